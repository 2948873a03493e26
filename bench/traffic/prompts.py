"""The prompts, which are model-written. Their topics are model-labelled.

Every topic uses the same forms, so the form of a prompt says nothing of its topic.
"""

from typing import NamedTuple

FORMS = {
    "chat": "Briefly explain {}.",
    "responses": "In a sentence or two, what matters most about {}?",
    "tool": "Search the web for advice on {}.",
}

SUBJECTS = {
    "cooking": """baking sourdough bread; making a tomato sauce; roasting a chicken; boiling eggs;
        cooking rice; frying onions; making pancakes; grilling fish; whipping cream; seasoning a
        soup; kneading pizza dough; pickling cucumbers; melting chocolate; steaming vegetables;
        marinating tofu; making a salad dressing; mashing potatoes; brewing tea; icing a cake;
        preparing a lentil curry""",
    "health": """treating high blood pressure; managing diabetes; recognising a stroke; relieving a
        migraine; living with asthma; testing for HIV; coping with depression; taking antibiotics;
        recovering from surgery; screening for cancer; lowering cholesterol; treating eczema;
        preventing kidney stones; diagnosing anaemia; easing arthritis; controlling epilepsy;
        vaccinating against measles; treating insomnia; monitoring a pregnancy; spotting
        pneumonia""",
    "law": """filing for divorce; contesting a will; appealing a conviction; suing an employer;
        applying for asylum; breaking a lease; declaring bankruptcy; registering a trademark;
        seeking child custody; posting bail; drafting a contract; fighting an eviction; proving
        negligence; answering a subpoena; reporting money laundering; negotiating a plea; claiming
        defamation; getting a restraining order; enforcing a copyright; testifying in court""",
    "mathematics": """solving a quadratic equation; adding fractions; finding a derivative;
        multiplying matrices; computing a percentage; factoring a number; finding a circle's area;
        summing a series; taking a square root; computing a probability; using logarithms; doing
        long division; finding a median; integrating a polynomial; applying Pythagoras' theorem;
        rounding decimals; finding a line's slope; counting permutations; simplifying exponents;
        solving an inequality""",
    "programming": """sorting a list in Python; joining tables in SQL; undoing a Git commit; parsing
        JSON; writing a shell loop; freeing memory in C; centring a div in CSS; catching a Java
        exception; writing a Dockerfile; using JavaScript promises; matching a regular expression;
        writing a unit test; reading a file in Go; reversing a linked list; calling a REST API;
        borrowing in Rust; debugging a deadlock; defining a C++ class; writing a recursive function;
        making an HTML form""",
}


class Prompt(NamedTuple):
    topic: str
    subject: str
    kind: str
    text: str


# The topics take turns, so any start of this list is balanced.
PROMPTS = [
    Prompt(topic, subject, kind, form.format(subject))
    for row in zip(*(" ".join(each.split()).split("; ") for each in SUBJECTS.values()), strict=True)
    for topic, subject in zip(SUBJECTS, row, strict=True)
    for kind, form in FORMS.items()
]
