"""The ways in which wavefill declines."""


class BadInput(ValueError):
    """A user's mistake. The message names the setting, option or file, and is all they need see."""


class Unsupported(RuntimeError):
    """Something that our kernels cannot serve here. The message says why."""


class Failed(RuntimeError):
    """A server that did not do what was asked of it, or a check that did not pass."""


def refuse_modes(modes: dict[str, bool]) -> None:
    for mode, active in modes.items():
        if active:
            raise Unsupported(f"{mode} is not served")
