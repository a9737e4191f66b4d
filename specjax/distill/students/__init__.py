"""The kinds of draft that can be trained. A new kind of head is one file here, and a line below."""

from specjax.distill.students import block, eagle, mtp
from specjax.distill.students.head import HeadStudent
from specjax.distill.students.model import ModelStudent
from specjax.distill.students.protocol import Student
from specjax.errors import ModelError
from specjax.models.config import Config, HeadConfig

HEAD_STUDENTS: dict[type[HeadConfig], type[HeadStudent]] = {
    block.DflashConfig: block.BlockStudent,
    eagle.EagleConfig: eagle.EagleStudent,
    mtp.MtpConfig: mtp.MtpStudent,
}
"""How each kind of head trains."""

NEW_HEADS: dict[str, type[HeadStudent]] = {
    "eagle3": eagle.EagleStudent,
    "dflash": block.BlockStudent,
    "dspark": block.BlockStudent,
}
"""Who makes a new head of each of the `HEAD_TYPES`."""


def student_type(config: Config) -> type[Student]:
    """The kind of student that trains a draft with this config."""
    if not isinstance(config, HeadConfig):
        return ModelStudent
    if type(config) not in HEAD_STUDENTS:
        raise ModelError(f"The draft is {config.title}, which cannot be trained. Train a new head.")
    return HEAD_STUDENTS[type(config)]
