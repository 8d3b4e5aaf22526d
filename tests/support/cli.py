"""An in-process CLI runner, which avoids the start-up time of a subprocess."""

from click.testing import CliRunner

from tracegrid_cli.main import tracegrid


def invoke_cli(*arguments, ok=True, env=None):
    """Run `tracegrid ARGUMENTS` and return click's Result. Assert that the exit code is 0 if `ok`, else nonzero."""
    result = CliRunner().invoke(tracegrid, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return result
