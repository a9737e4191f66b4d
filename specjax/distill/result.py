"""What a run achieved."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `train` returns.

    Each alpha is the mean chance that a draft is accepted, sum(min(p, q)), on the held-out prompts
    and at the run's temperature.

    Attributes:
        alpha_before: That of the draft as it was given. A model's is measured by its own pass over
            the target's responses, and a head's by decoding with it.
        alpha_after: That of the exported draft, measured in the same way.
        held_out_alpha_start: That of step 0, after any cutting and trimming, measured by the
            training pass on the target's responses.
        held_out_alpha: That of the exported draft, measured by the training pass.
        best_step: The step whose weights were exported.
        steps: The updates that were made.
        tokens: The response tokens that were trained on, repeats included.
        seconds: The time of the whole run, over all its starts.
        held_out_slots: For a head, the acceptance of a round's first draft, its second and so on,
            measured by the training pass. Empty for a model.
        decoded_slots: The same, measured by decoding.
        speedup_before: The predicted speed of decoding with the given draft, over plain decoding.
            It and the next four are None in a result that an earlier release stored.
        speedup_after: The same with the exported draft.
        margin_before: Half the width of the 95% interval of `speedup_before`, over the choice of
            prompts. The margins are None if only one prompt was held out.
        margin_after: The same for `speedup_after`.
        margin_of_gain: The same for the difference between the two.
        stages: The seconds that went into each stage, such as "compiling" and "training".

    Examples:
        A run's run.json holds these fields under "result".

        >>> import specjax
        >>> result = specjax.distill.Result(
        ...     alpha_before=0.5, alpha_after=0.6, held_out_alpha_start=0.5, held_out_alpha=0.6,
        ...     best_step=75, steps=90, tokens=30_000, seconds=900.0,
        ... )
        >>> round(float(specjax.theory.expected_tokens(result.alpha_after, 3)), 2)
        2.18
    """

    alpha_before: float
    alpha_after: float
    held_out_alpha_start: float
    held_out_alpha: float
    best_step: int
    steps: int
    tokens: int
    seconds: float
    held_out_slots: list[float] = field(default_factory=list)
    decoded_slots: list[float] = field(default_factory=list)
    speedup_before: float | None = None
    speedup_after: float | None = None
    margin_before: float | None = None
    margin_after: float | None = None
    margin_of_gain: float | None = None
    stages: dict[str, float] = field(default_factory=dict)
