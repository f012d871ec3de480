"""Parses a node name such as `SM_OfficeChair_02.001` into a semantic label.

As in English compounds, the last noun determines the category: a TV stand is a stand. Unknown words are ignored,
and so are room names. `Wall_TV` and `wall_bed_bath` are ambiguous, so their labels leave the choice to the geometry.
"""

import itertools
import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from navstress.core.robot import GOAL_CATEGORIES

# Synonyms per category. Goal categories include some German, French, Spanish and Italian words.
_SYNONYMS = {
    "chair": "armchair recliner rocker highchair stuhl sessel fauteuil chaise silla sillon sedia poltrona",
    "bed": "daybed bunkbed bedstead bett cama letto",
    "plant": "houseplant ficus monstera fern palm cactus succulent bonsai orchid dracaena yucca philodendron pothos"
    " pflanze plante planta pianta",
    "toilet": "wc watercloset toilette inodoro",
    "tv": "television tvset telly hdtv flatscreen fernseher televisor televisore",
    "sofa": "couch settee loveseat sectional chesterfield canape divano",
    "floor": "flooring ground slab",
    "ceiling": "roof",
    "wall": "partition wallpaper",
    "door": "doorway doorframe",
    "lamp": "light chandelier sconce pendant lampshade bulb",
    "table": "tisch",
    "cabinet": "cupboard wardrobe closet dresser drawer sideboard nightstand commode chest unit console credenza",
    "bookcase": "bookshelf shelf shelves shelving",
    "counter": "countertop worktop",
    "fridge": "refrigerator freezer",
    "oven": "stove cooker hob",
    "sink": "basin washbasin",
    "bathtub": "tub",
    "rug": "carpet mat",
    "picture": "painting poster photo artwork portrait",
    "curtain": "blinds drape",
    "bin": "trashcan dustbin wastebasket garbage trash",
    "stool": "ottoman pouf footstool",
    "tap": "faucet",
    "stairs": "staircase stair",
    "skirting": "baseboard",
    "phone": "cellphone",
    "cable": "wire",
}
_OTHER_CATEGORIES = (
    "window desk stand bench mirror shower towel microwave toaster kettle washer dryer dishwasher machine radiator"
    " fireplace column beam vase bowl mug cup plate bottle book box basket hamper ball basketball apple clock laptop"
    " computer monitor keyboard speaker remote controller mount bracket antenna paper roll brush plunger holder"
    " dispenser rack rail hanger sign switch socket statue toy pillow cushion blanket pot bag candle piano fan"
)
_NOUNS = {word: word for word in _OTHER_CATEGORIES.split()} | {
    word: category for category, words in _SYNONYMS.items() for word in (category, *words.split())
}
_PHRASES = {
    "dog bed": "pet bed", "cat bed": "pet bed", "pet bed": "pet bed", "flower bed": "flower bed",
    "sofa bed": "sofa", "love seat": "sofa", "water closet": "toilet", "flat screen": "tv", "potted tree": "plant",
    "potted flower": "plant", "wheel chair": "wheelchair", "chaise longue": "chaise longue",
    "night stand": "cabinet", "lamp stand": "lamp", "bread bin": "box", "table mat": "placemat",
}  # fmt: skip
_ROOM_WORDS = ("room", "area", "zone", "cubicle", "stall", "nook")
_ROOM_QUALIFIERS = ("bed", "tv", "toilet", "shower", "computer", "machine", "piano", "box", "ball", "toy", "stairs")
_STRUCTURES = ("wall", "floor", "ceiling", "door", "window", "skirting")
"""Categories that are often named after a room, and so after the goal object that the room is named for."""
_LOCATIONS = ("wall", "floor", "window")
"""Categories that may follow a goal object's noun as its location."""
_STANDALONE_PARTS = {
    "mattress": ("bed", "mattress"), "matress": ("bed", "mattress"), "headboard": ("bed", "headboard"),
    "leaves": ("plant", "leaves"), "foliage": ("plant", "foliage"),
}  # fmt: skip
"""(category, part) of the words that denote a part without the whole object's noun."""
_MAIN_PARTS = {
    "chair": "seat back backrest frame",
    "bed": "frame mattress base",
    "plant": "leaf leaves foliage stem trunk branch",
    "toilet": "bowl tank cistern base",
    "tv": "screen panel display frame bezel monitor",
    "sofa": "seat back backrest frame base",
}
"""Parts that imply the whole object. A minor part may belong to an object or occur alone."""
_MINOR_PARTS = (
    "leg foot feet arm armrest wheel cushion pillow blanket duvet sheet cover headboard pot soil seat lid handle"
    " button flush logo"
)
_PARTS = {goal: {*words.split(), *_MINOR_PARTS.split()} for goal, words in _MAIN_PARTS.items()}
_PREPOSITIONS = {"with", "and", "for", "on", "in", "by", "near", "next", "under", "behind", "beside", "above"}
_COLOR_WORDS = "grey gray blue green brown beige pink oak wood"
_STOREY_WORDS = "ground first second third upper lower top st nd rd th"
_IGNORED_PHRASES = {f"light {shade}" for shade in _COLOR_WORDS.split()} | {
    f"{word} floor" for word in _STOREY_WORDS.split()
}
"""After a noun, these phrases describe only its location or color."""
_NOISE_PATTERN = re.compile(
    r"(?i:wall.?(mounted|hung)|floor.?standing|(?=[a-f]*\d)[a-f\d]{12,}|[a-f\d]{8}(-[a-f\d]{4}){3})"
    r"|^(Chamfer)?Box\d\d"  # default cuboid name in 3ds Max
    r"|(?<=TV)(?=[a-z]{2})"
)
_MODIFIERS = (
    "office dining kitchen living lounge desk arm side single double king queen bunk day corner leather wood wooden"
    " modern big small indoor house potted smart flat led lcd coffee night dog cat pet flower wheel"
    " gaming rocking folding swivel"
)
_KNOWN_WORDS = {*_NOUNS, *_ROOM_WORDS, *_MODIFIERS.split()}.union(*_PARTS.values())


class SemanticLabel(NamedTuple):
    """Semantic label parsed from a name.

    Attributes:
        category: Object category.
        part: Part word, such as "leg", if the name denotes a part of a goal object.
        is_plural: Whether the noun is plural.
        alternative: Category of an earlier noun that may be the object instead, or empty if the name is unambiguous.
    """

    category: str
    part: str = ""
    is_plural: bool = False
    alternative: str = ""

    @property
    def categories(self) -> tuple[str, ...]:
        """The category, followed by the alternative if there is one."""
        return (self.category, self.alternative) if self.alternative else (self.category,)

    @property
    def goal_categories(self) -> tuple[str, ...]:
        """The goal categories among `categories`."""
        return tuple(category for category in self.categories if category in GOAL_CATEGORIES)

    @property
    def implies_whole_object(self) -> bool:
        """Whether the label denotes a whole object or one of its main parts."""
        return not self.part or self.part in _MAIN_PARTS[self.category].split()


def _singularize(word: str) -> str:
    return next(
        (form for form in (word, word.removesuffix("s"), word.removesuffix("es")) if form in _KNOWN_WORDS), word
    )


def _split_compound(word: str) -> list[str]:
    """Splits a compound such as `tvstand` into two known words. `bedside` and `embed` are not split."""
    split_indices = () if _singularize(word) in _KNOWN_WORDS or word == "bedside" else range(2, len(word) - 1)
    pairs = (
        [word[:index], word[index:]]
        for index in split_indices
        if word[:index] in _KNOWN_WORDS and _singularize(word[index:]) in _KNOWN_WORDS
    )
    return next(pairs, [word])


def _tokenize_name(name: str) -> list[str]:
    ascii_name = unicodedata.normalize("NFKD", name[-200:]).encode("ascii", "ignore").decode()
    tokens = re.findall(r"TVs(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+", _NOISE_PATTERN.sub(" ", ascii_name))
    return [word for token in tokens for word in _split_compound(token.lower())]


def is_part(name: str, goal_category: str) -> bool:
    """Returns whether `name` contains a word for a part of an object of `goal_category`."""
    return any(_singularize(word) in _PARTS[goal_category] for word in _tokenize_name(name))


def _is_room_name(word: str, next_word: str) -> bool:
    """A bed room is a room, whereas `Chair_Room1` is a chair."""
    return _NOUNS.get(word) in _ROOM_QUALIFIERS if next_word == "room" else next_word in _ROOM_WORDS


def _apply_noun(label: SemanticLabel | None, category: str, is_plural: bool) -> SemanticLabel:
    """Returns the label of a name in which a noun of `category` follows the words that gave `label`."""
    if label is None or label.category == category:
        return SemanticLabel(category, "", is_plural, label.alternative if label else "")
    if category in GOAL_CATEGORIES:
        structures = [name for name in label.categories if name in _STRUCTURES]
        return SemanticLabel(category, "", is_plural, (*structures, *label.goal_categories, "")[0])
    is_located_goal = category in _LOCATIONS and label.category in GOAL_CATEGORIES and not label.part
    return SemanticLabel(category, "", is_plural, label.category if is_located_goal else "")


def _parse_words(tokens: list[str]) -> SemanticLabel | None:
    label, previous_word = None, ""
    for token, next_word in itertools.pairwise([*tokens, ""]):
        word = _singularize(token)
        if label and word in _PREPOSITIONS:
            break
        is_room_name = _is_room_name(word, _singularize(next_word))
        if is_room_name or (label and _IGNORED_PHRASES & {f"{previous_word} {word}", f"{word} {next_word}"}):
            pass
        elif phrase := _PHRASES.get(f"{previous_word} {word}"):
            label = SemanticLabel(phrase)
        elif label and label.category in GOAL_CATEGORIES and word in _PARTS[label.category]:
            label = label._replace(part=label.part or word, is_plural=False)
        elif word in _NOUNS:
            label = _apply_noun(label, _NOUNS[word], is_plural=word != token)
        elif label is None and word in _STANDALONE_PARTS:
            label = SemanticLabel(*_STANDALONE_PARTS[word])
        previous_word = word
    return label


@lru_cache(maxsize=4096)
def parse_label(name: str) -> SemanticLabel | None:
    """Returns the label that the node or mesh `name` denotes, or None if it has no known noun.

    Text in brackets, which usually gives the location, counts only if the rest has no known noun.
    """
    unbracketed_name = re.sub(r"\(.*?\)|\[.*?]", " ", name[-200:])
    return _parse_words(_tokenize_name(unbracketed_name)) or _parse_words(_tokenize_name(name))
