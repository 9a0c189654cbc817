"""Every sentence of a final message, in English and Korean."""

LANGUAGES = ("en", "ko")

_SENTENCES = {
    "found": ("Found {address}.", "{address}의 위치를 찾았습니다."),
    "coordinates": ("It is at {latitude}, {longitude}.", "좌표는 {latitude}, {longitude}입니다."),
    "not_precise": (
        "This is general information about {city}, not a precise location.",
        "정확한 위치가 아니라 {city}에 대한 일반 정보입니다.",
    ),
    # Why there is no precise answer, by error category.
    "transient": ("The precise lookup did not answer.", "정밀 조회 서비스가 응답하지 않았습니다."),
    "not_found": (
        "No exact match for the address was found.",
        "주소와 정확히 일치하는 곳을 찾지 못했습니다.",
    ),
    "invalid_input": ("The precise lookup could not use the address.", "정밀 조회에 쓸 수 없는 주소입니다."),
    "malformed_output": (
        "The precise lookup's answer was unusable.",
        "정밀 조회의 응답이 올바르지 않았습니다.",
    ),
    "partial": ("The precise lookup's answer was cut short.", "정밀 조회의 응답이 중간에 끊겼습니다."),
    "service_unavailable": ("No precise lookup is available.", "정밀 조회를 사용할 수 없습니다."),
    "severe": ("The precise lookup failed unexpectedly.", "정밀 조회 중 예상하지 못한 오류가 났습니다."),
    "no_lookup": (
        "No precise lookup is set up (give the command --addresses FILE or --nominatim URL, "
        "or build_graph a precise_lookup).",
        "정밀 조회가 설정되어 있지 않습니다(명령에 --addresses FILE 또는 --nominatim URL을 주거나 "
        "build_graph에 precise_lookup을 넘겨 주세요).",
    ),
    "no_address": ("The question has no street address.", "질문에 상세 주소가 없습니다."),
    "no_answer": ("No location could be given.", "위치를 안내해 드리지 못했습니다."),
    "no_city": (
        "No city was recognised in the question (towns of under 15,000 people are not known). Add or check "
        'the city and its state or country, as in "100 Main Street, Springfield, IL".',
        '질문에서 도시를 알아내지 못했습니다. "서울특별시 중구 세종대로 110"처럼 도시를 함께 적어 주세요.',
    ),
    "no_area": (
        "General information about {city} could not be had either.",
        "{city}에 대한 일반 정보도 가져오지 못했습니다.",
    ),
    "conflict": (
        "The precise lookup found a place in {found}, but the question is about {asked}.",
        "질문하신 도시는 {asked}인데, 정밀 조회 결과는 {found}에 있습니다.",
    ),
    "review": ("A person should review this request.", "담당자의 검토가 필요합니다."),
    "blank": (
        'The question is blank. Give an address or a city, as in "Where is Mannerheimintie 5, Helsinki?"',
        '질문이 비어 있습니다. "서울특별시 중구 세종대로 110"처럼 주소나 도시를 적어 주세요.',
    ),
    "not_text": (
        "The question is not text. Give an address or a city as a string in `input`.",
        "질문이 문자열이 아닙니다. `input`에 주소나 도시를 문자열로 넣어 주세요.",
    ),
    "too_long": (
        "The question is too long. Shorten it to {length:,} characters or fewer.",
        "질문이 너무 깁니다. {length:,}자 이내로 줄여 주세요.",
    ),
    "bad_retries": (
        "max_retries is not valid. Give a whole number from 0 to {retries}.",
        "max_retries 값이 올바르지 않습니다. 0부터 {retries}까지의 정수를 넣어 주세요.",
    ),
}


def format_message(sentence: str, language: str, **values: object) -> str:
    return _SENTENCES[sentence][LANGUAGES.index(language)].format(**values)
