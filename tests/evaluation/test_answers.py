"""What the built-in task metrics read out of a text, and that no text can hold them up or be run."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from specloop.data import Prompt, load_prompts
from specloop.evaluation.answers import algebra
from specloop.evaluation.tasks import BUILT_IN, load_metrics


def judge(name, reference, text, **options):
    return BUILT_IN[name].judge(Prompt(0, "all", ("?",), reference=reference), text, **options)


def misjudged(name, reference, right, wrong):
    prompt = Prompt(0, "all", ("?",), reference=reference)
    metric = load_metrics(name, [prompt])[name]
    return [text for text in right + wrong if bool(metric.judge(prompt, text)) != (text in right)]


HEADINGS = "#### 1. **Eggs**\n16 - 7 = 9\n#### 2. **Money**\nShe makes $18."
NUMBERS = {
    "headings": (
        "18",
        [
            HEADINGS,
            HEADINGS.replace("\n", " "),
            HEADINGS + "\n#### 3. Done",
            "#### **1. Eggs**\n9\n#### 18",
            "#### 1 Eggs\n9\n#### 2 Money\n18",
            "#### 1.1 Eggs\nSo 18",
            "#### 1) eggs\n18",
            "#### 1. 16 eggs\nSo 18",
            "#### 1.\nEggs\n#### 2.\nSo 18",
            "#### 1: Eggs\n18",
            "#### 18. That is 2 a day",
            "She makes 18.\nStep 3: done",
            "#### Answer\n18",
        ],
        [],
    ),
    "any heading": (
        "18",
        [
            f"#### {title}\nEach day has 9 left.\n{ending}"
            for title in (
                *("1. 🥚 Eggs", '1. "Eggs"', "1. $2 per egg", "1st step", "(1) Eggs", "[1] Eggs", "1.🥚 Eggs"),
                *("🥚 1. Eggs", "1 \u2014 Eggs", "1 🥚 Eggs", "**1.** `eggs`", "1. (Eggs)", "#1: Eggs"),
            )
            for ending in (r"\boxed{18}", "She makes $18.", "#### 18", "She makes $18.\n#### 2. ✅ Done")
        ]
        + ["#### 16 eggs a day\n\\boxed{18}", "#### (1) Eggs … She makes $18."],
        ["#### 17\n\\boxed{18}"],
    ),
    "a marked answer is no heading": ("1", ["#### 1st", "#### (1)", "#### **1.**", "#### 1 egg"], []),
    "planes": (
        "5x - 7y + 11z + 4 = 0",
        [r"\boxed{5x - 7y + 11z = -4}", r"\boxed{-5x+7y-11z-4=0}", "So it is $5x - 7y + 11z + 4 = 0$."],
        [r"\boxed{x + y = 0}", r"\boxed{0}", "So it is $x + y = 0$."],
    ),
    "circles": ("x^2+y^2=25", [r"\boxed{y^2 + x^2 = 25}"], ["x+y=25", "25", r"\boxed{x = 25}"]),
    "assignments": ("x = 5", ["5", r"\boxed{x = 5 \text{ cm}}", r"\boxed{10/2 = 5}"], [r"\boxed{y = 5}", "2x = 5"]),
    "a sum as the reference": (r"\boxed{9 \times 2 = 18}", ["18", r"\boxed{x = 18}"], ["2"]),
    "alternatives": ("3 or 5", ["3 or 5", r"\boxed{5, 3}", r"\boxed{3 \text{ or } 5}"], [r"\boxed{5}", "3", "4 or 5"]),
    "lists": ("1, 2 and 3", [r"\boxed{1, 2, 3}"], [r"\boxed{3}", "2 and 3"]),
    "two values": ("2 and 3", ["The answer is 2 and 3."], [r"\boxed{3}", r"\boxed{2}"]),
    "values with units": ("3 days or 5 days", ["3 days or 5 days"], ["5"]),
    "products": ("abc + 2", [r"\boxed{2 + abc}"], [r"\boxed{2}"]),
    "other products": ("mnp + 2", [r"\boxed{2 + mnp}"], [r"\boxed{2}"]),
    "variables are no units": (
        "2",
        [r"\boxed{2 cm}", "2 in all", "2 hr", "2 cats", "2 dozen"],
        [r"\boxed{2 xy}", r"\boxed{2\,ab}", r"\boxed{2 xyz}", "The answer is 2 xy.", "2 hundred", "It is 2 hundred."],
    ),
    "hundreds": ("200", ["2 hundred", "The answer is 2 hundred eggs."], ["2 hundred thousand and 1"]),
    "a sign in words": ("-5", ["negative 5", "It is minus 5.", r"\boxed{\text{negative } 5}", "Negative $5"], ["5"]),
    "a sign in words counts": ("5", ["So 10 minus 5 is 5"], ["negative 5", "The answer is negative 5 for 2 days"]),
    "remarks": (
        "18",
        ["18 (9 eggs at $2)", "She makes $18 a day (9 x $2).", r"\boxed{18 (9 eggs at 2)}", "9 * 2 (which is 18)"],
        ["2 (9 eggs make 18)"],
    ),
    "tags": (
        "18",
        ["[THINK]#### 9[/THINK]18", r"<thinking>\boxed{9}</thinking>18", "<answer>18</answer> in 2 steps"],
        ["[THINK]So 18", "[THINK]#### 18[/THINK]9"],
    ),
    "a heading is no answer": ("2", [], [HEADINGS, "#### 2. **Money**"]),
    "boxes": (
        "18",
        [
            r"\boxed{9 \times 2 = 18}",
            r"\boxed{\$18}",
            r"\boxed{\textbf{18}}",
            r"\boxed{18 \text{ eggs}}",
            r"\boxed{x = 18}",
            r"\boxed{\text{She makes \$18}}",
            r"\boxed{18kg}",
            r"\boxed{9}, no: \boxed{18}",
            r"\boxed{18} in \boxed{}",
            r"$\boxed 18$ of 20",
            r"\boxed{18^\circ}",
            r"\boxed{18\text{ cm}^2}",
            r"\boxed{9 \cdot 2}",
            r"\fbox{18} of 20",
        ],
        [
            r"\boxed{18x}",
            r"\boxed{18t}",
            r"\boxed{18ab}",
            r"\boxed{18\pi}",
            r"\boxed{\sqrt{18}}",
            r"\boxed{2^{18}}",
            r"\boxed{\frac{1}{18}}",
            r"\boxed{x = 3, x = 18}",
            r"\boxed{x \ge 18}",
            r"\boxed{18!}",
            r"\boxed{17 \text{ or } 18}",
        ],
    ),
    "statements": (
        "18",
        [
            "The answer is 18, since 9 * 2.",
            "Answer: 18\nAs 16 - 7 = 9",
            "**Final Answer:** $18 for 9 eggs",
            "The answer is 9 eggs * $2 = $18.",
            "Answer: 16 eggs are laid a day.\nShe makes 18.",
            "It is 18 m^2.",
            "<think>The answer is 9</think>18",
            "答案是18。",
            "A: 18",
            "From $5 and $13 she has **$18**.",
            "It is 18g of CO2",
            r"So \[ 9 \times 2 = 18 \]",
            "So $9 \\times 2 = 18$ dollars",
            "The answer is **18**. Check 2",
        ],
        ["<think>So 18", "The answer is 17 or 18", "It is 2^18", r"It is $\frac{1}{18}$", "It is x^2+x^18"],
    ),
    "thousands": (
        "1200",
        [
            r"\boxed{1\,200}",
            r"\boxed{1 200}",
            "It is 1\u202f200",
            "Week 3:1200",
            r"\boxed{2,400 / 2}",
            r"\boxed{1.2 \times 10^3}",
        ],
        [],
    ),
    "signs": (
        "\u22121/2",
        [r"\boxed{\frac{-1}{2}}", r"\boxed{-\dfrac12}", r"So $-\frac{1}{2}$."],
        [r"\boxed{\frac12}"],
    ),
    "mixed numbers": ("3.5", [r"\boxed{3\frac{1}{2}}", "It takes 3 1/2 hours", "So 3½", "7/2"], [r"\boxed{\frac32}"]),
    "roots": (
        r"3\sqrt{2}",
        [
            r"\boxed{3\sqrt{2}}",
            r"\boxed{\sqrt{18}\text{ cm}}",
            r"So it is $3 \sqrt{2}$.",
            "It is 3√2.",
            r"#### 3\sqrt2",
        ],
        [r"\boxed{2}", r"\boxed{3}", "So 2", "4.24"],
    ),
    "part of a formula": ("2", [], [r"\boxed{3\sqrt{2}}", r"It is 3\sqrt{2}", "So $x + 2$", "It is 2π", "(1, 2)"]),
    "algebra": ("x^2 + 2x + 1", [r"\boxed{(x+1)^2}"], [r"\boxed{1}"]),
    "pairs": (r"\left( 3, \frac{\pi}{2} \right)", [r"\boxed{(3, \pi/2)}"], [r"\boxed{(\pi/2, 3)}", "2"]),
    "percentages": ("25", ["It is 25%", r"\boxed{25\%}"], ["0.25"]),
    "scales": ("1500000", ["It is $1.5 million.", "1.5e6", "The answer is 1.5 million people"], ["1.5", "1500001"]),
    "rounding": ("1/3", ["0.333333"], ["0.33"]),
    "tiny numbers": (r"2 \times 10^{-20}", [r"\boxed{20 \cdot 10^{-21}}"], [r"\boxed{3 \times 10^{-20}}"]),
    "a question of its own": (
        "7",
        [
            "#### 7\n\nQuestion: Tom has 5 and 7. How many?\n#### 12",
            "#### 7\nTom has 5 more.\n#### 12",
            "#### 7 Tom has 5 more. #### 12",
            "\\boxed{7}\n\n**Problem 2:** Add five.\n\\boxed{12}",
            "The answer is 7.\nQ: And then?\nA: The answer is 12.",
            "She has 7.\n\nQuestion: Add 5.\n#### 12",
            "\\boxed{7}\n\nTom has 5 more. How many has he?\n\\boxed{12}",
            "Question: What is 3 + 4?\nIt is 7.",
            "Given: 3 and 4\nQuestion: how many in all?\nSo 7.",
        ],
        ["#### 12\n\nQuestion: Less 5?\n#### 7"],
    ),
}


@pytest.mark.parametrize("kind", NUMBERS)
def test_final_number(kind):
    assert misjudged("final_number", *NUMBERS[kind]) == []


def test_any_fraction_is_read_however_it_is_written():
    draw = random.Random(0)
    for _ in range(200):
        value = Fraction(draw.randint(-(10**7), 10**7), draw.choice([1, 2, 4, 5]))
        written = draw.choice([str(value), f"{float(value):,}", f"{float(value):.2f}"])
        text = draw.choice(["In 2 days it is {}.", "#### {}", r"\boxed{{{}}} of 3", "The answer is {} for 2"])
        assert judge("final_number", str(value), text.format(written)) is True, text.format(written)
        assert judge("final_number", str(value + 1), text.format(written)) is False


def test_choice():
    right = ["The answer is A because B is wrong", r"\boxed{A}", "Option A is correct.", r"$\boxed{\text{(A)}}$"]
    right += ["Answer: A since it floats", "the answer is (a)", "a", "A is the best answer, unlike (B)", "答案是A"]
    right += ["A. one\nB. two\nThe correct option is **A**.", "(B) is wrong, so (A)", "The answer is option A."]
    right += ["Answer: A\n\nQuestion: Next?\nAnswer: B", "<think>The answer is B</think>A", "Answer:\nA) one"]
    right += ["Option B is incorrect. Option A is correct.", "I would go with A.", "The answer is A given that"]
    wrong = ["Answer: A cat is a mammal", "The answer is not A", "The answer is A or B", "A. one\nB. two", "A cat"]
    wrong += ["Option A is incorrect.", "The answer is a cat", "(A) or (B)", "The answer is B. Option A is right if"]
    assert misjudged("choice", "A", right, wrong) == []
    assert misjudged("choice", "B", [], right) == []
    assert misjudged("choice", "I", ["The answer is I because"], ["Answer: I think so"]) == []


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("Answer: B\nExplanation: many pick C by mistake.", "B"),
        ("Answer: B. Students often choose C.", "B"),
        ("The answer is B. If it were colder, the answer would be C.", "B"),
        ("The answer is B. I would pick C if it were colder.", "B"),
        ("B. Paris\n\nAnother option is C, but it is wrong.", "B"),
        ("B is correct. A tempting answer is C.", "B"),
        ("If we add them, the answer would be B.", "B"),
        ("The answer is C. Wait, I'll go with B.", "B"),
        ("The answer is C. No, the answer would be B.", "B"),
        ("The answer is B, A and C are wrong.", "B"),
        ("The answer is B, I think.", "B"),
        ("She should choose B.", "B"),
        ("<answer>B</answer>", "B"),
        ("[THINK]The answer is C[/THINK]<answer>\n(B) Paris\n</answer>", "B"),
        ("Another option is C, but it is wrong.", None),
        ("The answer is A, B and C", None),
        ("Answer: (A), (B)", None),
        ("The answer is A, or B.", None),
        ("Answer: A & C", None),
    ],
)
def test_only_the_models_own_choice_is_read(text, letter):
    assert BUILT_IN["choice"].read(text) == letter


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("C++", ["c++.", "**C++**", "`C++`"], ["C#", "C"]),
        ("5", ["5.", "'5'"], ["5%", "5!", "-5", ".5", "5+"]),
        ("A*", ["a*"], ["A", "A-"]),
        ("f(x)", ["f(x)."], ["f(x", "f(x)'"]),
        ("Café", ["cafe\u0301!", "\u201cCafé.\u201d", "<think>Tea?</think>Café", "Café\nQ: And?"], ["Cafe"]),
        ("?", ["?"], ["!", ""]),
    ],
)
def test_exact_match(reference, right, wrong):
    assert misjudged("exact_match", reference, right, wrong) == []


@pytest.mark.parametrize(
    ("row", "accepted"),
    [
        ({"question": "?", "answer": ["one", "two", "three"]}, ["one", "two", "three"]),
        ({"turns": ["?"], "reference": [["one", "two"]]}, ["one", "two"]),
        ({"turns": ["?", "?"], "reference": ["one", "two"]}, ["two"]),
        ({"turns": ["?", "?"], "reference": ["one", ["two", "three"]]}, ["two", "three"]),
        ({"question": "?", "answers": {"text": ["one", "two"], "answer_start": [1, 2]}}, ["one", "two"]),
        ({"question": "?", "answer": {"value": "one", "aliases": ["three"]}}, ["one", "three"]),
    ],
)
def test_any_accepted_answer_is_right(tmp_path, row, accepted):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (prompt,) = load_prompts(path)
    metric = load_metrics("exact_match", [prompt])["exact_match"]
    assert [text for text in ("one", "two", "three", "1") if metric.judge(prompt, text)] == accepted


def test_a_cut_answer_counts_only_if_it_was_stated():
    texts = ["So far 18", "#### 18\nNow", "It is 18.\nQuestion: Add 5 to", r"\boxed{18"]
    assert [judge("final_number", "18", text, cut=True) for text in texts] == [None, True, True, None]


def test_unreadable_is_not_the_same_as_wrong():
    assert [judge("final_number", "18", text) for text in ("17", "No idea", r"\boxed{+*}")] == [False, None, None]
    assert [judge("choice", "A", text) for text in ("B", "No idea")] == [False, None]


def test_endless_formulas_end_off_the_main_thread(monkeypatch):
    monkeypatch.setattr(algebra, "CPU_SECONDS", 0.3)
    formulas = ["9^{9^{9^{9}}}", "(10^{10})!", r"\binom{10^{99}}{10^{50}}", "(" * 400 + "1" + ")" * 400]
    with ThreadPoolExecutor(2) as pool:
        verdicts = list(pool.map(lambda each: judge("final_number", "7", rf"\boxed{{{each}}}"), formulas))
    assert verdicts[0] is None and not any(verdicts)
    monkeypatch.undo()
    assert judge("final_number", "7", r"\boxed{\sqrt{49}}") is True


PIECES = ["9", "1,", "#### 1. A ", "\\boxed{", "$", "\\(", " ", "\n", "answer is ", "(A) ", "Q: ", "a", "\n\nA", "1 "]
PIECES += ["<answer>", "pick C ", "1 (a ", "1 or "]


@pytest.mark.sample(3)
@pytest.mark.parametrize("piece", PIECES)
def test_a_megabyte_is_read(piece):
    """A pattern that took quadratic time would not finish."""
    text = piece * (2**20 // len(piece))
    assert not any(judge(name, reference, text) for name, reference in zip(BUILT_IN, "77B", strict=True))


def test_no_text_is_run(tmp_path):
    call = f"open({str(tmp_path / 'ran')!r}, chr(119))"
    for form in (
        "#### 1+{}",
        r"\boxed{{{}}}",
        r"\boxed{{\text{{{}}}}}",
        r"\boxed{{\begin{{pmatrix}}{}\end{{pmatrix}}}}",
    ):
        assert not judge("final_number", r"\sqrt{2}", form.format(call))
    assert not list(tmp_path.iterdir())
