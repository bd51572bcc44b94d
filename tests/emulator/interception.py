"""Sends CUDA calls through the watcher, while there is one."""

watcher = None


def _watched(name, plain):
    def call(*arguments):
        # Builtins may be gone when CuPy frees its last arrays, so test the watcher first.
        if not (method := watcher and getattr(watcher, name, None)):
            return plain(*arguments)
        with method.__self__.lock:
            return method(plain, *arguments)

    return call


def watched(functions):
    return {name: _watched(name, function) for name, function in functions.items()}
