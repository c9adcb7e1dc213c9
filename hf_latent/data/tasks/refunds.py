"""A reasoning model's log: a shop's policy, a customer's request, a trace, and a decision in JSON.

Validation and test have wordings and names of their own, so they show how a model does on requests that it never saw.
"""

import json
import random
from typing import Any

POLICY = (
    "You decide refunds. The first rule that applies counts. Deny gift cards. Deny after 30 days, or 60 for members. "
    "Escalate amounts over $300. Refund damaged items. Give credit for used items. Refund the rest. Reply as in "
    '{"order": "A-1", "customer": "Ann Lee", "action": "refund", "amount": 5, "reason": "returned"}'
)
WORDINGS = (
    "Hi, this is {name}. I bought {item} for {amount} {when}, order {order}. {state} {member}Can I get a refund?",
    "Order {order}: {item}, {amount}, bought {when}. {state} {member}Please refund it. {name}",
    "Hello! {member}I paid {amount} for {item} {when} and want my money back. {state} Order {order}. Thanks, {name}",
    "My name is {name}. I'd like to return {item}. It cost {amount}, I got it {when}. {member}{state} It's {order}.",
    "Refund request for {order} from {name}. I ordered {item} {when} at {amount}. {state} {member}",
    "I want to send back {item} that came {when}. {state} {member}The order is {order}, total {amount}. - {name}",
    "{name} here. {member}You charged me {amount} for {item} {when} under {order}. {state} What can you do?",
    "Dear team, could you refund order {order}? It was {item} for {amount}, from {when}. {member}{state} Bye, {name}",
    "I'm {name}, writing about {order}. I received {item} {when}. {state} {member}I'd like my {amount} back.",
    "hey, i got {item} {when} for {amount} and don't want it. {state} {member}order is {order}, name is {name}",
    "Please cancel the {amount} charge for {item}, delivered {when}. {member}{state} Reference {order}. From {name}",
    "Good morning. {state} I mean {item} from order {order}, which I bought {when} for {amount}. {member}Best, {name}",
    "Customer: {name}. Order: {order}. Item: {item}. Price: {amount}. Purchased: {when}. {state} {member}",
    "Is it too late to return {item}? I bought it {when}, order {order}, for {amount}. {member}{state} This is {name}.",
    "{member}I spent {amount} on {item} {when}. {state} The receipt says {order} and is in the name of {name}.",
    "About {order}: I need a refund of {amount} for {item} I picked up {when}. {state} {member}Sincerely, {name}",
    "It's {name} again. Order {order} was {item}, and it arrived {when}. {state} {member}It came to {amount}.",
    "Can you help? I'm returning {item} ({amount}, order {order}), purchased {when}. {member}{state} Cheers, {name}",
    "Greetings from {name}. I was sent {item} {when}, and was billed {amount} on {order}. {member}{state} Refund?",
    "I'd love a refund on {order}, please. {state} It is {item} worth {amount}, ordered {when}. {member}Yours, {name}",
    "This is {name}, and my order {order} from {when} has to go back. It's {item}, at {amount}. {state} {member}",
    "Sorry to ask. {member}I took {item} home {when} and it set me back {amount}. {state} See {order}. {name}",
    "Return wanted: {item}, which I paid {amount} for {when}. {state} {member}My name is {name}, my order is {order}.",
    "Hi, {name} speaking. Will you take back {item}? {state} Order {order}, placed {when}, was {amount}. {member}",
)
FIRST_NAMES = (
    "Maria James Wei Fatima John Priya Carlos Anna David Yuki Omar Laura Peter Sara Ivan Grace Tom Nina Paul Emma Raj "
    "Lucy Mark Olga Sam Rosa Ben Julia Ali Helen Leo Mia Hugo Clara Felix Amara Oscar Ingrid Tariq Zoe"
)
LAST_NAMES = (
    "Smith Garcia Chen Khan Brown Patel Silva Novak Jones Sato Hassan Rossi Miller Kim Petrov Adams Clark Lopez Weber "
    "Davis Singh Moore Young Hill Scott Green Baker Evans Ward Cruz Reed Park Berg Diaz Okafor Larsen "
    "Dubois Costa Fox Wong"
)
# The shares of each list above that a split draws from.
SPLITS = {"train": (0, 0.75), "validation": (0.75, 0.85), "test": (0.85, 1)}
GIFT_CARD = "a gift card"
ITEMS = ("a lamp", "a kettle", "a jacket", "a desk", "a camera", "a blender", "a tent", "a printer", "a rug", GIFT_CARD)
STATES = {
    "damaged": ("It arrived broken.", "It was damaged in the box.", "It came with a big crack.", "It does not work."),
    "used": ("I used it twice.", "I tried it for a while.", "It has been used a little.", "I opened it and used it."),
    "unused": ("It is still sealed.", "I never used it.", "It is unopened.", "Nothing is broken, and it is like new."),
}
MEMBERSHIPS = {
    True: ("I'm a member. ", "I have a membership. ", "I've been a member for years. "),
    False: ("", "", "I'm not a member. ", "I have no membership. "),
}
WINDOWS, LARGEST = {False: 30, True: 60}, 300


def _own(choices: tuple[str, ...] | list[str], split: str, rng: random.Random) -> str:
    start, stop = (round(share * len(choices)) for share in SPLITS[split])
    return rng.choice(choices[start:stop])


def _decide(item: str, days: int, is_member: bool, amount: int, state: str) -> tuple[list[str], str, str]:
    """The steps, the action and the reason."""
    if item == GIFT_CARD:
        return ["The item is a gift card, and the policy never refunds those, so I must deny it."], "deny", "gift card"
    window, who = WINDOWS[is_member], "a member" if is_member else "not a member"
    steps = [
        f"The item is {item}, which is not a gift card, so it can be returned.",
        f"The customer is {who}, so the return window is {window} days.",
    ]
    if days > window:
        return [*steps, f"It has been {days} days, which is past the window, so I must deny it."], "deny", "too late"
    steps.append(f"It has been {days} days, which is within the window.")
    if amount > LARGEST:
        last = f"The amount is ${amount}, which is over the limit, so a manager has to decide."
        return [*steps, last], "escalate", "large amount"
    steps.append(f"The amount is ${amount}, which is not over the limit, so I can decide this myself.")
    action, reason = {"damaged": ("refund", "damaged"), "used": ("credit", "used")}.get(state, ("refund", "returned"))
    return [*steps, f"The customer says that the item is {state}, so the policy calls for a {action}."], action, reason


def draw_refund(rng: random.Random, split: str) -> dict[str, Any]:
    name = " ".join(_own(names.split(), split, rng) for names in (FIRST_NAMES, LAST_NAMES))
    order, item, state = f"{rng.choice('ABCDEFGH')}-{rng.randint(1000, 9999)}", rng.choice(ITEMS), rng.choice([*STATES])
    days, amount = rng.randint(2, rng.choice((30, 90))), rng.randint(5, rng.choice((LARGEST, 600)))
    is_member = rng.random() < 0.4
    said = {"state": rng.choice(STATES[state]), "member": rng.choice(MEMBERSHIPS[is_member])}
    said |= {"amount": rng.choice(("${}", "{} dollars")).format(amount), "when": f"{days} days ago"}
    request = _own(WORDINGS, split, rng).format(name=name, order=order, item=item, **said).strip()
    steps, action, reason = _decide(item, days, is_member, amount, state)
    answer = {"order": order, "customer": name, "action": action, "amount": amount, "reason": reason}
    return {
        "prompt": [{"role": "system", "content": POLICY}, {"role": "user", "content": request}],
        "steps": ["Let me go through the policy one rule at a time.", *steps],
        "completion": json.dumps(answer),
    }
