from specjax.decode.inputs import check_pytrees
from specjax.models import as_target as check_target

__all__ = ["check_pytrees", "check_target"]
