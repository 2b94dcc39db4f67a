"""All the objectives. Where several could take the same data, the first one does."""

from tfm.model.objectives.choices import Choices
from tfm.model.objectives.conversations import Conversations
from tfm.model.objectives.labels import Labels
from tfm.model.objectives.lists import Lists
from tfm.model.objectives.masked import Masked
from tfm.model.objectives.objective import Objective
from tfm.model.objectives.pairs import Pairs
from tfm.model.objectives.preferences import Preferences
from tfm.model.objectives.rewards import Rewards
from tfm.model.objectives.text import Text

OBJECTIVES: list[type[Objective]] = [
    Text,
    Lists,
    Choices,  # a question with an answer would also pass for a conversation
    Conversations,
    Masked,
    Pairs,
    Labels,
    Preferences,
    Rewards,
]
