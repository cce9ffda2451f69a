"""The one exception that means "this is yours to fix", and not a bug."""


class UserError(ValueError):
    """Its message gives the cause and the remedy. The command line prints it and exits with 2."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
