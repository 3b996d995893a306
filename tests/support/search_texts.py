"""Varied texts for embedding and reranking, drawn from a few model-written sentences."""

import random

SENTENCES = [
    "The parcel left our warehouse on Monday and should reach you within three working days.",
    "To reset your password, open Settings, choose Security and follow the link that we send you.",
    "Refunds go back to the original card, usually 5 to 10 days after the return arrives.",
    "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen.",
    "In 1969, Apollo 11 landed in the Sea of Tranquility with about 25 seconds of fuel to spare.",
    "Knead the dough for ten minutes, cover it, and let it rise until it has doubled.",
    "A B-tree keeps its keys sorted, so that a lookup reads only O(log n) pages.",
    "The committee postponed its vote, citing unresolved questions about the budget.",
    "Ibuprofen should be taken with food; do not exceed 1,200 mg a day without advice.",
    "She wasn't sure whether it's the naïve approach or the café's Wi-Fi that failed.",
    "The striker equalised in the 89th minute, and the visitors won 4-3 on penalties.",
    "Interest is compounded monthly at 4.25% APR, with a late fee of €15.",
]
UNUSUAL = [
    "Die Lieferung verzögert sich wegen des Streiks voraussichtlich bis Donnerstag.",
    "Où est la gare la plus proche, s'il vous plaît ?",
    "Заказ был отправлен вчера вечером и прибудет в пятницу.",
    "您的订单已发货，预计三天内送达。",  # noqa: RUF001
    "パスワードを再設定するには、設定を開いてください。",
    "تم شحن طلبك وسيصل خلال ثلاثة أيام.",
    "आपका पार्सल कल तक पहुँच जाएगा।",
    "배송이 지연되어 죄송합니다.",
    "def mean(xs):\n\treturn sum(xs) / len(xs)  # TODO: empty list",
    "SELECT id, name FROM users WHERE created_at > '2024-01-01';",
    "omg this is AMAZING 🎉🎉 thx!!! 👩‍👩‍👧",
    "see https://example.com/a?b=c&d=%20 or write to help@example.com",
    "  leading and   doubled spaces,\r\na line break\u00a0and a ﬁ ligature ",
]


def varied(count: int, seed: int = 0) -> list[str]:
    """Words, sentences and long passages, in several scripts."""
    draw, texts = random.Random(seed), ["", " ", *SENTENCES, *UNUSUAL]
    while len(texts) < count:
        text = " ".join(draw.choices(SENTENCES + UNUSUAL, k=draw.choice([1, 1, 2, 3, 6, 12, 30])))
        texts.append(text[draw.randrange(len(text) // 2) :][: draw.choice([12, 80, 400, 4000])])
    return texts[:count]


def passages(count: int, seed: int = 0) -> list[str]:
    """English passages of 2 to 7 sentences."""
    draw = random.Random(seed)
    return [" ".join(draw.sample(SENTENCES, draw.randint(2, 7))) for _ in range(count)]
