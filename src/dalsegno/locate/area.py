"""The default area lookup: what GeoNames knows about a city."""

from dalsegno.locate.gazetteer import City, gazetteer
from dalsegno.locate.place_names import city_name, full_name

_MOST_NAMESAKES = 5

_FACTS = {
    "en": "{name} ({region}) has about {population:,} people. Its centre is at {latitude:.2f}, "
    "{longitude:.2f}, and its time zone is {timezone}.",
    "ko": "{name}({region})의 인구는 약 {population:,}명입니다. 중심 좌표는 {latitude:.2f}, {longitude:.2f}, "
    "시간대는 {timezone}입니다.",
}
_NAMESAKES = {
    "en": "The name is ambiguous, so add a state or country if you meant another: {others}.",
    "ko": "같은 이름의 다른 도시를 찾으셨다면 주(도)나 국가를 함께 적어 주세요: {others}.",
}
_MORE = {"en": "and {count} more", "ko": "외 {count}곳"}
_CREDIT = {"en": "Source: GeoNames (CC BY 4.0).", "ko": "출처: GeoNames (CC BY 4.0)."}


def describe_city(city: str, *, language: str = "en") -> dict[str, str] | None:
    """Facts about "Springfield" or "Springfield, IL", or `None` if no such city is known.

    Of several cities with one name it describes the largest, and names the others.

    It matches an exact or alternate name, without case or accents. It narrows by country, and by state in the
    US, Canada, Australia, the UK, Germany, South Korea and the larger states of India and Brazil. A Korean
    message names the city in Korean if GeoNames has such a name, as it does for about a fifth of them.
    """
    found = gazetteer().find(city)
    if not found:
        return None
    best, *others = found
    facts = _FACTS[language].format(
        name=city_name(best, language),
        region=best.region_name(korean=language == "ko"),
        population=best.population,
        latitude=best.point[0],
        longitude=best.point[1],
        timezone=best.timezone,
    )
    namesakes = [_NAMESAKES[language].format(others=_listed(others, language))] if others else []
    return {"city": best.name, "summary": " ".join([facts, *namesakes, _CREDIT[language]])}


def _listed(cities: list[City], language: str) -> str:
    names = [full_name(city, language) for city in cities[:_MOST_NAMESAKES]]
    if (count := len(cities) - len(names)) > 0:
        names.append(_MORE[language].format(count=count))
    return "; ".join(names)
