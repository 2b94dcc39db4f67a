"""How much reward a model's answers earn."""

import statistics
from collections.abc import Sequence

from tfm.model.data import rewards as prompts
from tfm.model.data.prompts import Prompter
from tfm.model.data.rewards_batches import Group
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.scores import Figure, Sample, Scores, wilson_interval
from tfm.model.inference.prompts import Prompt
from tfm.model.inference.sampling import sample_whole
from tfm.model.inference.settings import Sampling
from tfm.model.kernels.switch import with_kernels
from tfm.model.storage.record import ACCURACY, Metric
from tfm.model.storage.run import Model
from tfm.tokenizer.common.notices import counted

REWARD = Metric("reward", "reward", higher_is_better=True)
GREEDY_REWARD = Metric("greedy_reward", "greedy reward", higher_is_better=True)
PROMPTS_AT_ONCE = 64  # more are hardly faster, and their KV caches take memory


def best_and_worst(groups: Sequence[Group]) -> list[Sample]:
    """Of the group whose rewards differ the most."""
    if not groups:
        return []
    group = max(groups, key=lambda group: group.spread)
    ranked = sorted(zip(group.rewards, (answer.text for answer in group.answers), strict=True))
    return [
        Sample(group.question.prompt, text, label=f"{word}: {reward:.3g}")
        for word, (reward, text) in (("Best", ranked[-1]), ("Worst", ranked[0]))
    ]


def score_rewards(job: Evaluation) -> Scores:
    """Each prompt is answered twice: greedily, and by sampling as in training."""
    name, model = job.options.reward or prompts.EXACT, job.model
    reward = prompts.load_reward(name)
    questions = prompts.read_questions(job.corpus, name, job.notify)
    prompter = Prompter(model, any(question.is_chat for question in questions), job.notify)
    room = job.options.max_tokens or model.training.get("given", {}).get("max_tokens")
    room = room or prompts.answer_room(questions, prompter, name, job.context)
    encoded = prompts.encode_questions(questions, prompter, room, job.context, job.notify)
    questions, stop = [one for one, _ in encoded], prompts.stops_for(questions, prompter, name)
    starts = [Prompt(ids, sample=number) for number, (_, ids) in enumerate(encoded)]
    model = Model(with_kernels(model.network, job.notify, room), model.tokenizer)

    greedy: list[str] = []
    sampled: list[str] = []
    for first in range(0, len(starts), PROMPTS_AT_ONCE):
        for answers, temperature in ((greedy, 0), (sampled, 1)):
            sampling = Sampling(room, temperature, stop=stop, seed=0)
            found = sample_whole(model, starts[first : first + PROMPTS_AT_ONCE], sampling)
            answers += [completion.text for completion in found]
        job.progress(len(greedy), len(starts))

    earned = list(map(reward, questions, greedy))
    first_figure = Figure(GREEDY_REWARD, statistics.fmean(earned), "at temperature 0")
    if name == prompts.EXACT:
        low, high = wilson_interval(int(sum(earned)), len(earned))
        remark = f"right at temperature 0; 95% interval: {low:.1%} to {high:.1%}"
        first_figure = Figure(ACCURACY, statistics.fmean(earned), remark)
    mean = statistics.fmean(map(reward, questions, sampled))
    figures = [first_figure, Figure(REWARD, mean, "at temperature 1, as in training")]
    samples = [
        Sample(q.prompt, text, q.answer if name == prompts.EXACT else None)
        for q, text in zip(questions, greedy[:2], strict=False)
    ]
    size = counted(len(questions), "prompt")
    return Scores("rewards", figures, size, {"prompts": len(questions)}, samples)
