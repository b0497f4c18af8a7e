"""What child processes run. It is a module of its own so that spawn can import it."""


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
