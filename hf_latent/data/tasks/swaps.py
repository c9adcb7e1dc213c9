"""People hold things and swap them in pairs: what does one of them end with? Chance is 1 in the number of people.

After "tracking shuffled objects" of BIG-Bench Hard (Suzgun et al., 2022), in wording of our own. As there, the people's
initials run from A, and the lettered options list the things in the order of their first holders.

The chain follows the asked-for thing back to its first holder, with a step for each swap that moved it.
"""

import random
from typing import Any, NamedTuple

NAMES = ("Alice", "Bob", "Claire", "Dave", "Eve", "Fred", "Gertrude")
LETTERS = "ABCDEFG"


class Scene(NamedTuple):
    """`things` are separated by commas. In `holds`, {} is a thing; in the other texts, {kind} is the plural `kind`."""

    kind: str
    things: str
    holds: tuple[str, ...]
    ends: tuple[str, ...]


SCENES = (
    Scene("fruit", "pear,plum,fig,lime,peach,mango,melon,cherry", ("has a {}", "holds a {}"), ("has", "holds the")),
    Scene("tools", "saw,drill,rake,hammer,wrench,spade,file,clamp", ("has the {}", "takes a {}"), ("has the", "has")),
    Scene(
        "hats",
        "red hat,blue hat,green cap,pink cap,black hat,white cap,brown hat,yellow hat",
        ("has a {}", "wears a {}"),
        ("has the", "is wearing the"),
    ),
    Scene(
        "balls",
        "grey ball,red ball,gold ball,blue ball,tennis ball,purple ball,beach ball,green ball",
        ("has a {}", "is holding a {}"),
        ("has the", "is holding"),
    ),
    Scene(
        "books",
        "Emma,Dracula,Hamlet,The Time Machine,War and Peace,Jane Eyre,The Call of the Wild,A Tale of Two Cities",
        ("gets {}", "is reading {}"),
        ("has", "is reading"),
    ),
    Scene(
        "partners",
        "Omar,Nina,Paul,Rosa,Marco,Ingrid,Kenji,Tess",
        ("is with {}", "is dancing with {}", "plays with {}"),
        ("is with", "is dancing with"),
    ),
    Scene(
        "positions",
        "pitcher,catcher,shortstop,first base,left field,center field,right field,third base",
        ("plays {}", "is playing {}"),
        ("plays", "is playing"),
    ),
)
INTRODUCTIONS = (
    "{people} are friends. ",
    "{people} meet after school and compare their {kind}. ",
    "{people} are spending the day together. When it begins, this is how things stand: ",
    "{people} are members of a club, and like a change now and then. At the start, they each have one: ",
)
TRANSITIONS = (
    "They swap in pairs. ",
    "Later on, some of them exchange {kind}. ",
    "As time goes by, they trade {kind}, two people at a time. ",
)
SWAPS = (
    "{} and {} swap",
    "{} and {} trade",
    "{} swaps with {}",
    "{} and {} swap {kind}",
    "{} and {} trade {kind}",
    "{} and {} switch {kind}",
    "{} and {} exchange their {kind}",
)
# The words before the first swap, those in between, and the last.
ORDERS = (("First, ", "Then, ", "Finally, "), ("First, ", "Next, ", "Last, "), ("", "Then ", "Finally "))
ENDINGS = ("Now", "In the end,", "After all that,", "At the end of the day,")
# The share of questions that have an introduction, and likewise a transition.
WORDY = 0.3


def draw_swaps(rng: random.Random, people: int | None = None) -> dict[str, Any]:
    """With `people`, there are as many swaps. Otherwise there are 3-7 people, and one row in three may have fewer."""
    size = people or rng.randint(3, len(NAMES))
    count = people or rng.choice([size, size, rng.randint(1, size)])
    names, scene = NAMES[:size], rng.choice(SCENES)
    things = rng.sample(scene.things.split(","), size)
    swaps = [rng.sample(names, 2) for _ in range(count)]
    holder = asked = rng.choice(names)
    steps = []
    for pair in reversed(swaps):
        if holder in pair:
            receiver, holder = holder, pair[1 - pair.index(holder)]
            steps.append(f"{receiver} got it from {holder}")
    letter = holder[0]
    steps.append(f"So it is option {letter}")
    return {"prompt": _question(rng, scene, things, swaps, asked), "steps": steps, "completion": f"({letter})"}


def _question(rng: random.Random, scene: Scene, things: list[str], swaps: list[list[str]], asked: str) -> str:
    names, holds, swap = NAMES[: len(things)], rng.choice(scene.holds), rng.choice(SWAPS)
    introduction, transition = (
        rng.choice(texts).format(people=_listing(list(names)), kind=scene.kind) if rng.random() < WORDY else ""
        for texts in (INTRODUCTIONS, TRANSITIONS)
    )
    holdings = _listing([f"{name} {holds.format(thing)}" for name, thing in zip(names, things, strict=True)])
    first, between, last = rng.choice(ORDERS)
    leads = [first, *[between] * (len(swaps) - 2), last]
    events = " ".join(f"{lead}{swap.format(*pair, kind=scene.kind)}." for lead, pair in zip(leads, swaps, strict=False))
    options = "".join(f"\n({letter}) {thing}" for letter, thing in zip(LETTERS, things, strict=False))
    ending, gap = f"{rng.choice(ENDINGS)} {asked} {rng.choice(scene.ends)}", rng.choice(" \n") if transition else " "
    return f"{introduction}{holdings}.{gap}{transition}{events} {ending}\nOptions:{options}"


def _listing(items: list[str]) -> str:
    return f"{', '.join(items[:-1])}, and {items[-1]}"
