"""Korean questions: their wording, their particles, and addresses that run from province to house."""

import re

from dalsegno.locate.gazetteer import METROPOLIS, City, gazetteer, name_key
from dalsegno.locate.regions import Region, regions
from dalsegno.locate.text import has_digit, has_hangul, phrase

_WORDING = re.compile(
    r"(?:위치|주소|좌표|정보|위도|경도|지도|상세|정확|자세|어디|어딘|어딨|어느|어떻게|알려|알고|찾아|찾고|찾을|찾는"
    r"|검색|궁금|가르쳐|보여|부탁|안내|확인|조회|설명|가려|가나요|가야|가고|있|싶|주세|주실|안녕|감사|고마).*"
    r"|좀|줘|줘요|혹시|제발|지금|오늘|내일|대해|대해서|대한|관해|관한|가는|길|길을|법|방법|수|해|해줘|해요|저기요|뭐야"
)
_GLUED_WORDING = re.compile(r"(?<=.)(?:위치|어디|알려|찾아).*")
_PARTICLE = re.compile(r"(?<=.)(?:에서는|에서|에는|까지|으로|이랑|이라는|라는|은|는|이|가|을|를|의|에)$")
_PARTICLE_AFTER_FOREIGN = re.compile(
    r"(?<=[0-9A-Za-zÀ-ɏ])(?:번지)?(?:에서|까지|으로|은|는|이|가|을|를|의|에)?$"
)
_OFFICIAL = re.compile(r"[가-힣]{2,}(?:시|군)")
_ADDRESS_PART = re.compile(r".+(?:구|동|읍|면|로|길)")
_LANDMARK = re.compile(r"(?<=..)(?:역|시청|청|국제공항|공항|터미널|타워|항)$")

# Cities whose bare names are also everyday words: budget, princess, Mars, copper, "let's go", ...
_ORDINARY = frozenset(
    """가자 거창 경주 고성 고양 공주 광명 구리 구미 기장 동해 무안 부여 상주 세종 양산 양주 영광 영동 영주
    예산 오산 완주 이천 장성 장수 진주 충무 한성 화성 경성 보성 연일 서동""".split()  # noqa: SIM905
)


def is_address_part(word: str) -> bool:
    """Whether a word names a district, a neighbourhood or a road."""
    return has_hangul(word) and bool(_ADDRESS_PART.fullmatch(word))


def strip_wording(question: str) -> tuple[list[str], bool]:
    """The words that name the place, and whether the question asked for one."""
    given = re.sub(r"[?!？。~]|\.(?= |$)", " ", question).split()
    kept = []
    for word, following in zip(given, [*given[1:], ""], strict=True):
        if _WORDING.fullmatch(word.strip(",")):
            continue
        word = _PARTICLE_AFTER_FOREIGN.sub("", _GLUED_WORDING.sub("", word))
        stem = _PARTICLE.sub("", word)
        is_last = not following or _WORDING.fullmatch(following)
        is_particle = not _cities(word) and (_cities(stem) or _regions(stem) or (is_last and len(stem) > 1))
        kept.append(stem if is_particle and word != "고양이" else word)  # a cat, not Goyang
    return kept, bool(re.search("위치|주소|좌표|어디|어딘|어딨|찾|가는|가려|대해|정보", question))


def find_korean_city(words: list[str], *, asks_for_place: bool) -> tuple[list[City], bool] | None:
    """What the city in these words can mean, and whether they name anything besides it and its regions.

    `None` if they name no city in Hangul.
    """
    words = [word.strip(",") for word in words]
    within = [found for word in words if (found := _regions(word)) and not _cities(word)]
    named = []
    for index, word in enumerate(words):
        is_placed = within or any(is_address_part(each) or has_digit(each) for each in words[index + 1 :])
        is_subject = asks_for_place and len(words) == 1
        if cities := _meant(word, is_expected=bool(is_placed or is_subject)):
            named.append((word, cities))
        elif _OFFICIAL.fullmatch(word) and is_placed and not _is_metropolis(named):
            return [], True  # a town that the gazetteer lacks
    if not named:
        return None
    if _is_metropolis(named[:1]) and all(map(_OFFICIAL.fullmatch, [word for word, _ in named[1:]])):
        del named[1:]  # 부산 기장군
    official = [each for each in named if _OFFICIAL.fullmatch(each[0])]
    word, cities = (official or named)[0]
    if not official and any(others[0] != cities[0] for _, others in named):
        return [], True
    cities = [city for city in cities if all(map(city.is_in, within))]
    if word.endswith("광역시"):
        cities = cities[:1]
    return cities, any(not _cities(each) and not _regions(each) for each in words)


def _meant(word: str, *, is_expected: bool) -> list[City]:
    if not (cities := _cities(word)):
        stem = _LANDMARK.sub("", word)
        return [city for city in _cities(stem) if city.country == "KR" or city.population >= METROPOLIS]
    if _OFFICIAL.fullmatch(word) or is_expected:
        return cities
    is_obscure = cities[0].country != "KR" and len(word) < 4 and cities[0].population < METROPOLIS / 2
    return [] if word in _ORDINARY or is_obscure or len(word) == 1 else cities


def _cities(word: str) -> list[City]:
    if not has_hangul(word) or (_regions(word) and word.endswith("도")):
        return []
    cities = gazetteer().called(name_key(word))
    return [city for city in cities if not _regions(word) or city.is_in(_regions(word))]


def _regions(word: str) -> frozenset[Region]:
    key = phrase(word)
    return (
        (regions().called(key) or regions().called(key.removesuffix("주")))
        if has_hangul(key)
        else frozenset()
    )


def _is_metropolis(named: list[tuple[str, list[City]]]) -> bool:
    return any(cities[0].population >= METROPOLIS for _, cities in named)
