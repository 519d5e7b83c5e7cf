"""The exceptions that wavefill raises, each with a message meant for the user."""


class BadInput(ValueError):
    """A user's mistake. The message names the setting, option or file, and is all they need see."""


class CannotTell(BadInput):
    """A question that `wavefill check` could answer only by guessing.

    The message names the line or option in the way, and says how to get an exact answer.
    """


class Unsupported(RuntimeError):
    """A model, mode or GPU that our kernels cannot serve. The message says why."""


class WrongKernel(Unsupported):
    """A kernel of ours whose result was too far from float64."""


class InvalidArgument(ValueError, Unsupported):
    """An argument that the kernels would misread. An engine leaves such a call to stock."""


class Failed(RuntimeError):
    """A server that did not do what was asked of it, or a check that did not pass."""


def refuse_modes(modes: dict[str, bool]) -> None:
    """Raise `Unsupported` for the first mode that is active. The keys are the modes' names."""
    for mode, active in modes.items():
        if active:
            raise Unsupported(f"{mode} is not served")
