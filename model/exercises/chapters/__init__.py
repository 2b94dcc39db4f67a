"""The exercises. A new one is an `Exercise` here, and its name in `syllabus`."""

from tfm.model.exercises.chapters import (
    attention,
    block,
    heads,
    later,
    sampling,
    tokens,
    training,
)

EXERCISES = {
    exercise.name: exercise
    for chapter in (tokens, attention, heads, block, training, sampling, later)
    for exercise in chapter.EXERCISES
}
