"""What a run achieved."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Result:
    """Acceptance is alpha on the held-out prompts, at the run's temperature."""

    alpha_before: float
    """Of the draft as it was given, measured by the decoder."""
    alpha_after: float
    """Of the exported draft, measured by the decoder."""
    held_out_alpha_start: float
    """At step 0, after any cutting and trimming, as training measured it."""
    held_out_alpha: float
    """Of the exported draft, as training measured it."""
    best_step: int
    """The step whose weights were exported."""
    steps: int
    tokens: int
    """Response tokens trained on, repeats included."""
    seconds: float
    """The whole run, over all its starts."""
    held_out_slots: list[float] = field(default_factory=list)
    """For a head: its acceptance in each slot, as training measured it."""
    decoded_slots: list[float] = field(default_factory=list)
    """The same from the decoder."""
