"""Reinforcement learning by group relative policy optimization, or GRPO (Shao et al. 2024).

There are no answers to copy. The model, here called the *policy*, writes a group of answers to each
prompt, and a function gives each a reward. An answer's *advantage* is how much better it is than
the others in its group. A step makes answers with a positive advantage likelier, and the others
less likely. A frozen copy of the starting model, the *reference*, tells how far it has drifted.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tfm.model.data import rewards as prompts
from tfm.model.data.batches import IGNORED, Batch, Preview
from tfm.model.data.prompts import Prompter
from tfm.model.data.rewards_batches import Group, Prompts, as_batch, write_prompts
from tfm.model.evaluation.job import Evaluation
from tfm.model.evaluation.loss import log_probabilities
from tfm.model.evaluation.rewards import PROMPTS_AT_ONCE, REWARD, best_and_worst, score_rewards
from tfm.model.evaluation.scores import Sample, Scores
from tfm.model.inference.rollouts import Rollouts, frozen_copy
from tfm.model.inference.settings import Sampling
from tfm.model.objectives.objective import Sums
from tfm.model.objectives.support.guard import TEXT_LOSS_RISE, Guarded, gentle_rate
from tfm.model.objectives.support.preparation import Preparation, Prepared
from tfm.model.storage.record import DataSummary, Metric, Recipe
from tfm.model.storage.run import Model
from tfm.model.storage.tokens import Split
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import counted
from tfm.tokenizer.common.shell import command_line

BETA = 0.2  # the KL term's weight; at 0.1, a small model came close to the guard's limit
BETA_EXACT = 0.04  # the paper's; less will do where only the right answer earns anything
GROUP_SIZE = 8  # larger groups judge an answer better, and leave room for fewer prompts
PATIENCE = 20  # steps, after which a reward that has never varied stops the run
KL = Metric("kl", "KL drift", "nats")
_NO_VARIETY = (
    "The reward has never varied within a group, so no answer was better than another, and nothing "
    "was learned. Give part of the reward for a near miss, or first train on some right answers."
)


def advantages(rewards: Tensor) -> Tensor:
    """(prompts, group size): how many standard deviations each reward is above its group's mean."""
    spread = rewards.std(dim=1, keepdim=True)
    return (rewards - rewards.mean(dim=1, keepdim=True)) / (spread + 1e-4)


def grpo_loss(
    policy: Tensor, reference: Tensor, advantage: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss and KL, from log-probabilities (answers, tokens) and advantages (answers,).

    Each batch is used for one step only. So the ratio of the new policy to the one that sampled is
    1, and needs no clipping. Its gradient is that of the log-probability.
    """
    ratio = torch.exp(policy - policy.detach())
    # An estimate of the KL divergence from the sampled token alone, which is never negative.
    kl = torch.exp(reference - policy) - (reference - policy) - 1
    return -advantage[:, None] * ratio + beta * kl, kl


class Rewards(Guarded):
    name = "rewards"
    learns_from = "prompts with a --reward"
    description = "a decoder that learns from the rewards of its own answers (GRPO)"
    layouts = prompts.LAYOUTS
    flags = ("reward", "max_tokens", "group_size", "beta", "guard", "system")
    metrics = (REWARD, KL, TEXT_LOSS_RISE)
    train: Prompts
    valid: Prompts
    latest: Sequence[Group] = ()  # to show

    def batch(self, network: Transformer, step: int, progress: float) -> Batch:
        drawn = self.train.batch(self.recipe.seed, step - 1, self.prompt_tokens)
        numbers = drawn.extras["number"].tolist()
        groups = self._sample_groups(self.train, numbers, self.group_size, seed=step)
        self._check_variety(groups, step)
        return self._with_reference(groups)

    def loss(self, network: Transformer, batch: Batch) -> tuple[Tensor, Sums]:
        policy, extras = log_probabilities(network, batch), batch.extras
        loss, kl = grpo_loss(policy, extras["reference"], extras["advantage"], self.beta)
        is_answer = batch.targets != IGNORED
        return (loss * is_answer).sum(), {"reward": extras["reward"].sum(), "kl": kl.sum()}

    def count(self, batch: Batch) -> int:
        """Answers, not tokens: dividing by its length would let a bad answer hide by going on."""
        return len(batch.ids)

    def _sample_groups(
        self, data: Prompts, numbers: Sequence[int], size: int, seed: int
    ) -> list[Group]:
        """Sample `size` answers to each of these prompts, and reward them."""
        seed = hash((self.recipe.seed, seed)) % 2**32
        sampling = Sampling(
            self.max_tokens, temperature=1, stop=self.data.details["stop"], seed=seed
        )
        starts = [data.ids(number) for number in numbers]
        sampled = self.policy.sample(starts, size, sampling)
        groups = []
        for number, start, answers in zip(numbers, starts, sampled, strict=True):
            question = data.questions[number]
            try:
                rewards = [self.reward(question, answer.text) for answer in answers]
            except TfmError as error:
                raise self._stopped(str(error)) from error
            groups.append(Group(question, start, answers, rewards))
        return groups

    @torch.no_grad()
    def _with_reference(self, groups: list[Group]) -> Batch:
        batch, rewards = as_batch(groups), torch.tensor([group.rewards for group in groups])
        on_device = batch.with_shared_prefix().to(self.reference.device)
        batch.extras["reference"] = log_probabilities(self.reference, on_device).cpu()
        batch.extras["reward"] = rewards.flatten()
        # A lone answer, as in validation, has nothing to be better than.
        advantage = advantages(rewards) if rewards.size(1) > 1 else torch.zeros_like(rewards)
        batch.extras["advantage"] = advantage.flatten()
        return batch

    def _check_variety(self, groups: list[Group], step: int) -> None:
        if any(group.spread for group in groups):
            self.state["has_varied"], self.latest = torch.tensor(True), groups
        elif step >= PATIENCE and "has_varied" not in self.state:
            raise self._stopped(f"{_NO_VARIETY} {groups[0].in_words()}")

    def _stopped(self, problem: str) -> TfmError:
        again = command_line("train", "--resume", self.folder, "--reward", self.reward_name)
        return TfmError(f"{problem}\nThe run is kept. Mend the reward, and go on with: {again}")

    def begin(self, network: Transformer) -> None:
        super().begin(network)
        self.reward = prompts.load_reward(self.reward_name)
        checksum = torch.tensor(prompts.reward_checksum(self.reward_name))
        if self.state.get("reward_checksum", checksum) != checksum:
            self.is_rescaled = True
            self.notify("The reward has changed, so the scores up to here no longer count.")
        self.state["reward_checksum"] = checksum
        self.reference = frozen_copy(network, self.state)
        # A narrow model's time goes on drawing its tokens, which compiled layers would not spare.
        self.policy = Rollouts(network, self.tokenizer, compiled=network.config.width >= 256)

    def validation_batches(self, network: Transformer, fixed: list[Batch]) -> Iterable[Batch]:
        """One answer to each prompt, or several if the prompts are few, with a fixed seed."""
        numbers = [number for batch in fixed for number in batch.extras["number"].tolist()]
        # Each validation may cost a hundredth of the run, but has from 32 to 256 answers.
        affordable = self.recipe.expected_steps * self.recipe.batch_tokens // 100
        size = min(affordable // sum(batch.size for batch in fixed), 256 // len(numbers))
        size = max(size, math.ceil(32 / len(numbers)))
        at_once = max(1, PROMPTS_AT_ONCE // size)
        for first in range(0, len(numbers), at_once):
            part = numbers[first : first + at_once]
            yield self._with_reference(self._sample_groups(self.valid, part, size, seed=0))

    @classmethod
    def takes(cls, kind: str) -> bool:
        return kind in ("prompts", "lines")

    @classmethod
    def prepare(cls, job: Preparation) -> Prepared:
        if not (job.base and (name := job.options.reward)):
            raise UsageError("Rewards need --reward exact, or --reward FILE.py.")
        prompts.load_reward(name)  # a file that cannot run is refused before there is a run
        questions = prompts.read_questions(job.corpus, name, job.notify)
        given = (
            prompts.read_questions(job.valid, name, job.notify_of("valid")) if job.valid else None
        )
        sides = job.split(lambda: questions, given, lambda question: question.text, "prompts")
        everything, context = [*questions, *sides.valid], job.longest_allowed()
        are_chats = any(question.is_chat for question in everything)
        prompter = Prompter(job.base, are_chats, job.notify, job.options.system)
        room = job.options.max_tokens or prompts.answer_room(everything, prompter, name, context)
        rows = {}
        for split, side in sides.both():
            encoded = prompts.encode_questions(side, prompter, room, context, job.notify_of(split))
            rows[split] = write_prompts(job.folder, split, encoded, room)
        stop, is_exact = prompts.stops_for(everything, prompter, name), name == prompts.EXACT
        return cls.write(job, prompter, rows, "prompt", room=room, stop=stop, exact=is_exact)

    @classmethod
    def batch_tokens(cls, usual: Recipe, data: DataSummary) -> int:
        # A step should see the answers to at least four prompts.
        return max(usual.batch_tokens, 4 * GROUP_SIZE * data.train_tokens // data.documents)

    @classmethod
    def defaults(cls, usual: Recipe, data: DataSummary) -> dict[str, Any]:
        # Sampling and the reference make a token cost about three times as much.
        steps = usual.steps or math.ceil(usual.expected_steps / 3)
        # Tuned at width 128, where it gives 1.8e-4. Rewards are noisy, so wider models get less.
        share = 96 / data.details["width"]
        rate = gentle_rate(usual, share, steps)
        return {"expected_steps": steps, "lr": rate}

    @classmethod
    def evaluate(cls, job: Evaluation) -> Scores:
        return score_rewards(job)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        options, details = self.options, self.data.details
        if options.reward in (None, prompts.EXACT) and not details["exact"]:
            raise UsageError(
                "This run's reward is a Python file, and tfm runs no code that the command does "
                "not name. Give it again with --reward FILE.py."
            )
        self.reward_name = options.reward or prompts.EXACT
        self.is_guarded = self.is_guarded and options.beta != 0
        usual = BETA_EXACT if details["exact"] else BETA
        self.beta = options.beta or (usual if self.is_guarded else 0.0)
        self.group_size, self.max_tokens = options.group_size or GROUP_SIZE, details["room"]
        self.prompt_tokens = max(1, self.recipe.batch_tokens // self.group_size)

    def open(self, split: Split) -> Prompts:
        return Prompts.read_with_questions(self.folder, split)

    def preview(self) -> Preview:
        prompt = self.tokenizer.decode(self.train.ids(len(self.train) // 2))
        return [
            (prompt, False),
            (f"(its own answers, of up to {counted(self.max_tokens, 'token')})", True),
        ]

    def epochs(self, steps: int, tokens: int) -> float:
        return steps / min(len(self.train), math.ceil(len(self.train.tokens) / self.prompt_tokens))

    def samples(self, model: Callable[[], Model], final: bool) -> list[Sample]:
        if final:
            numbers = range(min(len(self.valid), 2 if self.data.details["width"] > 256 else 16))
            self.policy = Rollouts(model().network, self.tokenizer)
            self.latest = self._sample_groups(self.valid, numbers, self.group_size, seed=0)
        return best_and_worst(self.latest)

    def report(self, model: Model, share: float, spare: Callable[[], float]) -> Scores:
        scores = super().report(model, share, spare)
        is_silent = "has_varied" not in self.state
        return dataclasses.replace(scores, warning=_NO_VARIETY) if is_silent else scores

    def meaning(self, value: float) -> str:
        what = (
            "This share of its answers is right"
            if self.reward_name == prompts.EXACT
            else "Its answers earn this on average"
        )
        return f"{what}, when they are sampled at temperature 1. The drift is in nats an answer."
