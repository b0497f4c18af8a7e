"""To type checkers a container is a Dataset, since a DataLoader takes it.

At run time that base would give each container a `__dict__`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.utils.data import Dataset

    AsDataset = Dataset[Any]
else:
    AsDataset = object
