"""`potluck train`"""

import typer

from potluck.cli.job_flags import with_job_flags
from potluck.cli.job_runner import plan_and_report, run_and_report
from potluck.cli.output import JsonFlag
from potluck.recipes.options import JobOptions
from potluck.waiting import waiting_for


@with_job_flags
def train(options: JobOptions, as_json: JsonFlag = False) -> None:
    """Fine-tune a language model on your text, or run a small demo.

    The same command resumes a run that was stopped or killed.

    \b
    Examples:
      potluck train
      potluck train --model llama-8b-q4_k_m.gguf --data chats.jsonl --out tuned
      potluck train --model ./base --quantize q4_k_m --data chats.jsonl --memory 7GiB --plan
      potluck train --model distilbert/distilgpt2 --data notes.txt --out tuned --plot
      potluck train --model ./base --data chats.jsonl --out tuned --epochs 3 --devices cuda:0,cuda:1
    """
    with waiting_for("loading PyTorch"):
        from potluck.training import api
        from potluck.training.parallel import torchrun

    if torchrun.under_torchrun():
        raise ValueError("potluck train starts its own workers. Run it without torchrun, and give --devices.")
    if options.plan:
        plan_and_report(options, as_json=as_json)
    else:
        run_and_report(options, api.train, as_json=as_json)


def register(app: typer.Typer) -> None:
    app.command()(train)
