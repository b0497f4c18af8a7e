"""What a container pretends to be, so that training frameworks handle it with no glue.

| module | disguise | the framework call that needs it |
| --- | --- | --- |
| `ranks` | a class for each number of batch dims | `type(batch)(mapping)`, by which Accelerate, Fabric and the Trainer copy a batch |
| `fields` | a dataclass, whose one field has the tensors | DDP's and FSDP2's search of a model's output; Lightning's casts |
| `protocol` | a Mapping that can be rebuilt | Lightning's size inference, Accelerate's dispatcher, CutMix, `DataLoader` |
| `dataset` | a `Dataset`, to type checkers alone | `DataLoader(td)` |
| `engines` | none: it tells when Ray or Dask is the caller | Ray Data's reading of a mapping and its `collate_fn`; pickles for tasks |
| `tensordict` | none: it sees through the other library's | any call that is handed one of its containers |

`default_collate` needs no disguise: it has a registry, which `_collate` adds to.
"""  # noqa: E501
