"""`python -m specjax` is the `specjax` command."""

from specjax.cli import main

if __name__ == "__main__":
    main()
