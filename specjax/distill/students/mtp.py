"""A target's MTP layer as the student. It trains on several slots at once, as EAGLE-3 does."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

from specjax.distill.students.eagle import EagleStudent
from specjax.distill.students.protocol import Parameters, Tensors, for_checkpoint
from specjax.files import write_json
from specjax.models.families import mtp, read_fields
from specjax.models.heads.mtp import MtpConfig


class MtpStudent(EagleStudent):
    """It is exported alone, with the names that it has in its target's checkpoint."""

    library = "specjax"
    usage = "put its tensors in place of the target's `mtp.*`, for any engine that reads those."

    def initial_parameters(self, shortlist: np.ndarray | None) -> Parameters:
        parameters, target = super().initial_parameters(shortlist), self.target
        borrowed = {
            "head.weight": jnp.asarray(target.unpacked(target.config.head_name), self.draft.dtype),
            "target_norm.weight": jnp.asarray(target.unpacked("norm.weight")),
        }
        return parameters._replace(frozen=(parameters.frozen or {}) | borrowed)

    def export(self, folder: Path, parameters: Parameters) -> Tensors:
        config, dtype, target = self.description.config, self.draft.dtype, self.target.description
        assert isinstance(config, MtpConfig)
        theirs, _ = read_fields(target.folders[0], target.name)
        write_json(folder / "config.json", mtp.fields_alone(theirs, config) | {"dtype": dtype})
        return for_checkpoint(parameters.weights, mtp.FAMILY, config, dtype)
