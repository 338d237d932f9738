"""Run a job file every night, on Airflow 3. Copy this to the DAGs folder, and install tokenmill on the workers.

The job file is the run's `job` parameter, or else TOKENMILL_JOB. TOKENMILL_SCHEDULE is the cron schedule.
"""

import json
import os
from datetime import timedelta
from typing import Any

from airflow.exceptions import AirflowException, AirflowFailException
from airflow.providers.standard.hooks.subprocess import SubprocessHook
from airflow.sdk import DAG, BaseOperator, Param

BAD_INPUT = 2
# The last try's process may still hold the output. Without the wait, that would end this one as bad input.
DEFAULT_ENV = {"TOKENMILL_CLAIM_WAIT_SECONDS": "600"}


class TokenmillOperator(BaseOperator):
    """`tokenmill run`, in the job file's folder. Its summary is the task's result."""

    template_fields = ("job", "flags")

    def __init__(self, *, job: str, flags: tuple[str, ...] = (), **options: Any) -> None:
        super().__init__(**options)
        self.job, self.flags = job, flags
        self._hook: SubprocessHook | None = None

    def execute(self, context: Any) -> dict[str, Any]:
        job, self._hook = os.path.abspath(self.job), SubprocessHook()
        if not os.path.isfile(job):
            raise AirflowFailException(f"There is no job file {job}. Set the parameter `job`, or TOKENMILL_JOB.")
        command = ["tokenmill", "run", job, *self.flags, "--json"]
        code, last_line = self._hook.run_command(command, env=DEFAULT_ENV | dict(os.environ), cwd=os.path.dirname(job))
        if code:
            # A retry resumes, which does not cure bad input.
            raise (AirflowFailException if code == BAD_INPUT else AirflowException)(f"Exit code {code}: {last_line}")
        return dict(json.loads(last_line))

    def on_kill(self) -> None:
        if self._hook:
            self._hook.send_sigterm()


with DAG(
    "tokenmill",
    schedule=os.environ.get("TOKENMILL_SCHEDULE", "0 2 * * *"),
    catchup=False,
    max_active_runs=1,
    params={"job": Param(os.environ.get("TOKENMILL_JOB", "job.yaml"), type="string")},
):
    TokenmillOperator(task_id="run", job="{{ params.job }}", retries=3, retry_delay=timedelta(minutes=5))
