"""Compiles a JSON Schema or a regex to an automaton over a model's tokens."""

from specjax.grammar.automaton import Automaton, check_pattern, compile_pattern
from specjax.grammar.patterns import regex_pattern, schema_pattern
