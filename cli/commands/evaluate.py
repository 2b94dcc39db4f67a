"""`tfm evaluate`."""

from tfm.cli import options
from tfm.cli.commands.own_code import WithCode, own_code
from tfm.cli.console import note, warn
from tfm.cli.output.flags import Destination, OutputFile, ThemeName
from tfm.model.evaluation.settings import PairFiles, Scoring, check_test_files
from tfm.model.inference.settings import Machine, device_for
from tfm.tokenizer.readers.settings import ReadSettings

EXAMPLES = options.examples(
    "tfm evaluate book another-book.txt",
    "tfm evaluate openai-community/gpt2 poem.txt --surprise",
    "tfm evaluate tuned more-chats.jsonl",
    "tfm evaluate translator --source test.en --target test.de --json",
)


@options.with_settings
def command(
    model: options.Model,
    files: options.Files = None,
    *,
    quantize: options.Quantize = None,
    device: options.Device = "auto",
    output: OutputFile = None,
    as_json: options.Json = False,
    force: options.Force = False,
    theme: ThemeName = "auto",
    with_code: WithCode = None,
    pair_files: PairFiles,
    scoring: Scoring,
    reading: ReadSettings,
    machine: Machine,
) -> None:
    """Score a model on data that it was not trained on. The data's layout says how."""
    device, files = device_for(device, quantize), files or []
    check_test_files(files, pair_files)
    destination = Destination(output, as_json, force, theme)
    destination.check([*files, *vars(pair_files).values()])

    from tfm.model.storage.summary import summarise

    summary = summarise(model, note)

    from tfm.cli.output.show import show_report
    from tfm.cli.views.evaluation import scores_report
    from tfm.cli.views.progress import meter
    from tfm.model.evaluation.job import Evaluation
    from tfm.model.inference.loading import load_for_inference
    from tfm.model.inference.machine import running_on
    from tfm.model.objectives.support.evaluate import open_test

    objective, corpus = open_test(
        model, summary.config, summary.training, files, pair_files, scoring, reading, note
    )
    with own_code(with_code):
        loaded = load_for_inference(model, device, quantize, note, kernels=machine.kernels)
        with running_on(machine), meter() as bar:
            task = bar.add_task("Scoring", total=None)

            def progress(done: int, total: int | None) -> None:
                bar.update(task, completed=done, total=total)

            scores = objective.evaluate(Evaluation(loaded, corpus, scoring, progress, warn))
    show_report(scores_report(f"{model} on {corpus.name}", scores, loaded.tokenizer), destination)
