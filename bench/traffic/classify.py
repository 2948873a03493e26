"""Guesses topics from traces, with all that the relay sees and with duration and size alone.

Traces come in the order of the prompts, any number of times over.
"""

from typing import NamedTuple

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from .prompts import PROMPTS

TOPICS = np.unique([prompt.topic for prompt in PROMPTS], return_inverse=True)[1]
SUBJECTS = np.unique([prompt.subject for prompt in PROMPTS], return_inverse=True)[1]
CHANCE = np.bincount(TOPICS).max() / len(TOPICS)

WRAPPING = 18  # In a plain chunk: Binary HTTP's length, and the tag.
FOLDS, REPEATS = 5, 1
QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1)


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, scores):
        """With a 95% interval. The bootstrap draws subjects, since their prompts are alike."""
        subjects = np.resize(SUBJECTS, len(scores))
        means = np.bincount(subjects, scores) / np.bincount(subjects)
        draws = np.random.default_rng(0).choice(means, (10_000, len(means))).mean(axis=1)
        return cls(means.mean(), *np.quantile(draws, (0.025, 0.975)))

    def __str__(self):
        return "{:.1f} ({:.1f} to {:.1f})".format(*(100 * value for value in self))


def baseline(traces):
    """How often each trace's topic is guessed, by the best learner that knows two numbers."""
    return _best(_on_numbers(np.array([_totals(trace) for trace in traces])))


def attack(traces):
    """The same for the best learner that knows more. Each has a view, lest noise drown a leak."""
    totals = np.array([_totals(trace) for trace in traces])
    sizes = np.hstack([totals, _sizes(traces)])
    gaps = np.array([_gaps(trace) for trace in traces])
    steps = np.hstack([totals, [_steps(trace) for trace in traces]])
    words = TfidfVectorizer(analyzer=_ngrams, min_df=2, sublinear_tf=True)
    guesses = [_guess(make_pipeline(words, LogisticRegression(C=10, max_iter=1000)), traces)]
    for view in (sizes, steps, np.hstack([totals, gaps]), np.hstack([sizes, steps, gaps])):
        guesses += _on_numbers(view)
    return _best([*guesses, (guesses[0] + np.mean(guesses[1:4], axis=0))])


def _on_numbers(features):
    learners = (
        make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000)),
        make_pipeline(StandardScaler(), SVC()),
        ExtraTreesClassifier(100, min_samples_leaf=3, random_state=0),
    )
    return [_guess(learner, features) for learner in learners]


def _guess(learner, features):
    """Scores by repeat, trace and topic. No subject, so no answer, is in training and test."""
    method = "predict_proba" if hasattr(learner, "predict_proba") else "decision_function"
    folds = (StratifiedGroupKFold(FOLDS, shuffle=True, random_state=n) for n in range(REPEATS))
    topics, subjects = (np.resize(labels, len(features)) for labels in (TOPICS, SUBJECTS))
    scores = np.array(
        [
            cross_val_predict(learner, features, topics, groups=subjects, cv=cv, method=method)
            for cv in folds
        ]
    )
    return scores / scores.std()


def _best(guesses):
    """Choosing by the test results flatters the side with more learners, which is the attack."""
    guesses = [*guesses, np.mean(guesses, axis=0)]
    topics = np.resize(TOPICS, guesses[0].shape[1])
    return max(((each.argmax(axis=2) == topics).mean(axis=0) for each in guesses), key=np.mean)


def _totals(trace):
    duration, size = trace.times[-1], sum(trace.writes)
    return [duration, size, size / duration, np.log(duration), np.log(size)]


def _sizes(traces):
    """The spread of the events' sizes. The commonest size tells how many share a larger chunk."""
    usual = np.bincount(np.concatenate([trace.chunks for trace in traces])).argmax() - WRAPPING
    rows = []
    for trace in traces:
        chunks = np.array(trace.chunks[2:] or trace.chunks) - WRAPPING
        counts = np.maximum(np.round(chunks / usual), 1).astype(int)
        events = np.clip(np.repeat(chunks / counts - usual, counts), -8, 12)
        histogram = np.histogram(events, np.arange(-4.5, 12))[0] / len(events)
        spread = [events.mean(), events.std(), np.abs(np.diff(events, prepend=0)).mean()]
        spread += [*np.quantile(events, QUANTILES), *histogram, *_first(events, 8)]
        rows.append([trace.request, len(events), *spread])
    return rows


def _steps(trace):
    """When the size of a write changes, and to what."""
    writes = np.array(trace.writes)
    changes = np.flatnonzero(np.abs(np.diff(writes)) > 64) + 1
    return [
        *(len(writes), len(changes), writes.max(), writes.argmax(), *_first(writes[::-1], 3)),
        *_first(changes, 3),
        *_first(writes[changes], 3),
        *_first(np.array(trace.times)[changes], 3),
        *_first(len(writes) - changes[::-1], 3),
    ]


def _gaps(trace):
    gaps = np.diff(trace.times, prepend=0)
    ends = [*_first(gaps, 12), *_first(gaps[::-1], 12)]
    return [gaps.mean(), gaps.std(), *np.quantile(gaps, QUANTILES), *ends]


def _ngrams(trace):
    """Runs of sizes: without cover the lengths of tokens, and with it the frames in each tick."""
    sizes = trace.chunks if len(set(trace.chunks)) > 1 else trace.writes
    return [tuple(sizes[i : i + n]) for n in (1, 2, 3, 4) for i in range(len(sizes) - n + 1)]


def _first(values, count):
    return [*values[:count], *[0] * (count - len(values))]
