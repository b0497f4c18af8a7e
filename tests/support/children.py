"""What child processes run. It is a module of its own so that spawn can import it."""

import torch

from tdinterop import Spec, TensorDict


class LateLabels(torch.utils.data.IterableDataset):
    """Specs that the receiver cannot know, and more of them than it remembers."""

    def __iter__(self):
        specs = [Spec("categorical", labels=range(i, i + 300)) for i in range(140)]
        for spec in specs * 2:
            yield TensorDict(batch_size=[1]).set("c", [0], spec=spec)


def serve(pipe):
    """Run each piece of code on the container that comes with it, and send back its `result`."""
    while True:
        code, container = pipe.recv()
        scope = {"x": container}
        try:
            exec(code, scope)
        except Exception as error:
            scope["result"] = error
        pipe.send(scope.get("result"))
