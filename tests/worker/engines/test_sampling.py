import numpy as np
import pytest

from disagg_server.worker.engine import Sampling
from disagg_server.worker.engines.cpu.sampling import sample
from disagg_server.worker.model import Draw

PROBABILITIES = np.array([0.1, 0.4, 0.2, 0.3])
LOGITS = (np.log(PROBABILITIES) + 5).astype(np.float32)


def draw(tokens=(0,), banned=(), **sampling):
    return sample(LOGITS, Draw(Sampling(**sampling), tokens, 1, frozenset(banned)))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.45}, [0, 4, 2, 3]),
        ({"banned": [1], "top_k": 2}, [0, 0, 2, 3]),
        ({"tokens": [0, 1, 1], "presence_penalty": np.log(2)}, [1, 2, 2, 3]),
        ({"tokens": [0, 1, 1], "frequency_penalty": np.log(2)}, [1, 1, 2, 3]),
    ],
)
def test_tokens_are_drawn_from_the_right_distribution(options, weights):
    counts = np.bincount([draw(seed=seed, **options).id for seed in range(2000)], minlength=4)
    assert counts / 2000 == pytest.approx(np.array(weights) / sum(weights), abs=0.03)
    assert list(counts == 0) == [weight == 0 for weight in weights]


def test_the_draw_depends_on_seed_and_position_alone():
    def answer(seed, filler):
        return [draw([filler] * length, seed=seed).id for length in range(1, 40)]

    assert answer(-5, 0) == answer(-5, 3) != answer(6, 0)
    assert len(set(answer(-5, 0))) == 4
    assert answer(None, 0) != answer(None, 0)


def test_logprobs_are_those_of_the_model_before_any_cut():
    token = draw(temperature=0, banned=[1, 3], logprobs=2)
    assert (token.id, token.logprobs.rank) == (2, 3)
    assert token.logprobs.logprob == pytest.approx(np.log(0.2))
    assert [id for id, _ in token.logprobs.top] == [1, 3]


def test_the_repetition_penalty_can_ignore_the_start_of_the_prompt():
    logits = np.array([3, 2.9, 2], np.float32)

    def drawn(ignored):
        sampling = Sampling(temperature=0, repetition_penalty=2, prompt_ignore_length=ignored)
        return sample(logits, Draw(sampling, [0, 1], 2, frozenset())).id

    assert [drawn(None), drawn(1), drawn(9)] == [2, 0, 0]
