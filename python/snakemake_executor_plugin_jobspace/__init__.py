"""The executor for `snakemake --executor jobspace`."""

from dataclasses import dataclass, field
from typing import Optional

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from . import _reads
from ._executor import Executor

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

# Snakemake imports its plugins before it reads the Snakefile.
_reads.observe()


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    # Snakemake's parser does not understand `str | None`.
    options: Optional[str] = field(  # noqa: UP045
        default=None,
        metadata={"help": "Options of `space submit` for all jobs, such as '--site cluster --retries 1'"},
    )


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    can_transfer_local_files=True,
    # Other users can read a job's command, but not its variables.
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)
