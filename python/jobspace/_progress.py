"""Shows a progress bar in a terminal or a notebook."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator

# Work that is done sooner shows no bar.
DELAY_SECONDS = 1.0

# Takes the number of jobs that are done, and of all jobs if that is known.
Show = Callable[[int, int | None], None]


def _is_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextlib.contextmanager
def bar(label: str, is_wanted: bool | None) -> Iterator[Show]:
    """With `is_wanted` None, the bar shows unless standard error is a file or a pipe."""
    if is_wanted is None:
        is_wanted = _is_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    if not is_wanted:
        yield lambda done, total: None
        return
    with warnings.catch_warnings():
        # Without ipywidgets a notebook gets a bar of text, which is no reason for a warning.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    # A notebook's widget shows no bar at all unless it starts with a total.
    with tqdm(total=1, desc=label, unit="job", delay=DELAY_SECONDS, miniters=0) as shown:

        def show(done: int, total: int | None) -> None:
            shown.total = total
            shown.update(done - shown.n)

        yield show
