"""How threads run a program together.

The first to arrive leads: it runs the small instructions alone, and announces each large one. A
large one has a share for each thread, which belongs to whoever claims it first. So the leader never
waits for a thread that has not started, and takes its share instead.

Cores are seldom equally fast. So a product has several shares for each thread, and a thread that
has done its own goes on to its neighbour's, from the far end.

The threads talk through a few counters, each on a cache line of its own.
"""

from kvgpt.fast.cpu.instructions import BY_COLUMNS, INSTRUCTION, LINEAR, compiled, inline, operand
from kvgpt.fast.cpu.simd import (
    atomic_add,
    atomic_max,
    atomic_word,
    call,
    pause,
    prefetch,
    prefetch_far,
    word,
)

LINE = 128  # bytes
ARRIVED, ANNOUNCED, FINISHED, CLAIMS = (LINE * i for i in range(4))
PRODUCT_SHARES = 4  # for each thread, at most
LOOK_AHEAD = 400_000  # bytes of weights that a waiting thread fetches. They must fit its own cache.


def counters_size(threads: int) -> int:
    return CLAIMS + LINE * threads * PRODUCT_SHARES


@inline
def shares_each(instruction: int) -> int:
    """How many shares of this instruction each thread has."""
    op, splits = operand(instruction, -1)[:2]
    return splits if op in (LINEAR, BY_COLUMNS) else 1


@inline
def do_shares(
    function: int, program: int, counters: int, step: int, me: int, owner: int, threads: int
) -> None:
    """Take the owner's shares until one is found taken: from the front if they are mine.

    Steps count from 1. A claim is the last step for which that share was taken.
    """
    instruction, done = program + (step - 1) * INSTRUCTION, 0
    each = shares_each(instruction)
    while done < each:
        place = done if me == owner else each - 1 - done
        claim = counters + CLAIMS + LINE * (owner * PRODUCT_SHARES + place)
        if atomic_max(claim, step) >= step:
            break
        call(function, (instruction, owner * each + place, threads * each))
        done += 1
    if done:
        atomic_add(counters + FINISHED, done)


@inline
def lead(function: int, program: int, count: int, counters: int, threads: int) -> None:
    expected = 0
    for index in range(count):
        instruction = program + index * INSTRUCTION
        for line in range(0, 320, 64):
            prefetch(instruction + 3 * INSTRUCTION + line)
        if threads == 1 or word(instruction + 8) == 0:
            call(function, (instruction, 0, 1))
            continue
        atomic_max(counters + ANNOUNCED, index + 1)
        for owner in range(threads):
            do_shares(function, program, counters, index + 1, 0, owner, threads)
        expected += threads * shares_each(instruction)
        while atomic_word(counters + FINISHED) < expected:
            pause(0)
    atomic_max(counters + ANNOUNCED, count + 1)


@inline
def next_weights(program: int, count: int, step: int, share: int, shares: int) -> tuple[int, int]:
    """Where this share of the next product's weights begins, and how far to fetch it."""
    for index in range(step, count):
        header = operand(program + index * INSTRUCTION, -1)
        op, splits, rows = header.address, header.kind, header.s2
        if splits and op in (LINEAR, BY_COLUMNS):
            weight = operand(program + index * INSTRUCTION, 2)
            start = weight.address + rows * share // shares * weight.s2
            return start, start + min(LOOK_AHEAD, rows // shares * weight.s2)
        if splits:
            break
    return 0, 0


@inline
def follow(function: int, program: int, count: int, counters: int, me: int, threads: int) -> None:
    done = 0
    while done <= count:
        ahead, end = next_weights(program, count, done, me, threads)
        while atomic_word(counters + ANNOUNCED) == done:
            if ahead < end:  # memory would otherwise stand idle while the leader works alone
                for line in range(0, 512, 64):
                    prefetch_far(ahead + line)
                ahead += 512
            else:
                pause(0)
        done = atomic_word(counters + ANNOUNCED)
        if done <= count:
            do_shares(function, program, counters, done, me, me, threads)
            if shares_each(program + (done - 1) * INSTRUCTION) > 1:
                do_shares(function, program, counters, done, me, me - 1, threads)


@compiled()
def take_part(function: int, program: int, count: int, counters: int, threads: int) -> None:
    me = atomic_add(counters + ARRIVED, 1)
    if me == 0:
        lead(function, program, count, counters, threads)
    else:
        follow(function, program, count, counters, me, threads)
