import random

import pytest

from puna.engine.pages import SPARE_PAGES, PagePool, pages_for
from puna.errors import OutOfMemoryError
from puna.kernels.step import PAGE_TOKENS


def pool_of_at_most(limit):
    def resize(pages):
        if pages > limit:
            raise OutOfMemoryError("full")

    return PagePool(resize)


def test_it_grows_with_room_to_spare_while_there_is_any():
    pool = pool_of_at_most(SPARE_PAGES + 3)
    assert (pool.take(2), pool.size) == ([0, 1], 2 + SPARE_PAGES)
    assert (len(pool.take(SPARE_PAGES + 1)), pool.size) == (SPARE_PAGES + 1, SPARE_PAGES + 3)
    with pytest.raises(OutOfMemoryError):
        pool.take(1)
    assert pool.held == pool.size == SPARE_PAGES + 3


def test_idle_pages_are_given_up_from_the_end_of_their_text():
    pool, text = pool_of_at_most(3), list(range(3 * PAGE_TOKENS))
    with pool.leased(3) as pages:
        pool.publish(text, pages)
    assert pool.take(1) == pages[2:]
    assert pool.borrow(text) == pages[:2]


def test_a_borrowed_page_always_holds_the_borrowers_text():
    rng, pool = random.Random(0), pool_of_at_most(24)
    contents, tables, borrowed = {}, [], 0
    for _ in range(2000):
        if len(tables) == 6 or (tables and rng.random() < 0.5):
            pool.release(tables.pop(rng.randrange(len(tables))))
            continue
        text = [token for _ in range(4) for token in [rng.randrange(3)] * PAGE_TOKENS][
            : rng.randrange(1, 257)
        ]
        shared = pool.borrow(text)
        own = pool.take(pages_for(len(text)) - len(shared))
        assert not set(own) & {page for table in tables for page in table}
        for index, page in enumerate(shared + own):
            if page in own:
                contents[page] = text[: (index + 1) * PAGE_TOKENS]
            assert contents[page] == text[: (index + 1) * PAGE_TOKENS]
        pool.publish(text, shared + own)
        tables.append(shared + own)
        borrowed += len(shared)
    for table in tables:
        pool.release(table)
    assert (pool.held, borrowed > 300) == (0, True)
