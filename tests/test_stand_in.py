"The stand-in notices what a card would get wrong, and nothing else"

from contextlib import nullcontext

import pytest
import torch


def raises_unless(is_safe, stand_in, missing):
    return nullcontext() if is_safe else pytest.raises(stand_in.Race, match=f"{missing} is missing")


ORDERS = {
    "wait_stream": lambda first, then: then.wait_stream(first),
    "wait_event": lambda first, then: then.wait_event(first.record_event()),
    "the host waits": lambda first, then: first.synchronize(),
    "none": lambda first, then: None,
    "the wrong way round": lambda first, then: first.wait_stream(then),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "first, then", [(torch.neg_, torch.neg), (torch.neg, torch.neg_), (torch.neg_, lambda x: torch.cat([x[:1], x]))]
)
def test_two_streams_that_share_memory_must_be_in_order(stand_in, order, first, then):
    with raises_unless(order not in ("none", "the wrong way round"), stand_in, "wait_stream"), stand_in.Card() as card:
        x, main, side = torch.ones(2).to(card.device), torch.card.current_stream(), torch.card.Stream()
        torch.card.synchronize()
        with torch.card.stream(side):
            first(x)
        ORDERS[order](side, main)
        then(x)


def test_an_event_covers_only_what_came_before_it(stand_in):
    with pytest.raises(stand_in.Race), stand_in.Card() as card:
        with torch.card.stream(side := torch.card.Stream()):
            event, x = side.record_event(), torch.ones(2, device=card.device)
        torch.card.current_stream().wait_event(event)
        x.neg()


@pytest.mark.parametrize("remedy", ["record_stream", "wait_stream", "the host waits", None])
def test_memory_that_another_stream_uses_must_not_be_handed_out_again(stand_in, remedy):
    with raises_unless(remedy, stand_in, "record_stream"), stand_in.Card() as card:
        main, side = torch.card.current_stream(), torch.card.Stream()
        with torch.card.stream(side):
            x = torch.ones(2, device=card.device)
        main.wait_stream(side)
        x.neg()
        if remedy == "record_stream":
            x.record_stream(main)
        elif remedy:
            ORDERS[remedy](main, side)
        del x
        with torch.card.stream(side):
            torch.zeros(2, device=card.device)


def test_waits_are_counted_by_stream(stand_in):
    with stand_in.Card() as card:
        main, side = torch.card.current_stream(), torch.card.Stream()
        torch.ones((), device=card.device).item()
        event = main.record_event()
        with torch.card.stream(side):
            torch.ones(2).to(card.device).tolist()
        assert card.waits == {main: 1, side: 2} and not event.query()


def test_a_scalar_on_the_host_is_read_but_not_written(stand_in):
    with stand_in.Card() as card:
        x, total = torch.ones((), device=card.device), torch.tensor(1.0)
        assert (x + total).item() == 2
        with pytest.raises(RuntimeError, match="same device"):
            total += x
