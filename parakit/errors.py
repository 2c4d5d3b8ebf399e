"""The errors that parakit raises."""


class ParakitError(Exception):
    """The base of every parakit error.

    >>> issubclass(pk.CheckpointError, pk.ParakitError)
    True
    """


class ShardingError(ParakitError, ValueError):
    """A mesh, layout or sharding plan that cannot be carried out.

    >>> try:
    ...     pk.Layout(pk.Mesh(dp=2), "tp")
    ... except pk.ShardingError as error:
    ...     print(error)
    Mesh(dp=2) has no axis 'tp'. Its axes are: 'dp'.
    """


class CheckpointError(ParakitError):
    """A checkpoint that cannot be written, read or trusted.

    >>> saved = {"w": pk.TensorSpec((4,), "float32", pk.Layout(pk.Mesh(dp=2)))}
    >>> try:
    ...     pk.plan_load(saved, {"v": saved["w"]}).check()
    ... except pk.CheckpointError as error:
    ...     print(str(error).splitlines()[0])
    The checkpoint does not fit the target (2 problems):
    """
