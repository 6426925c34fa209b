"""Roman numerals, up to 89. Larger ones are rare in text, and more often initials."""

ROMAN = r"(?=[IVXL])(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXL])"
_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50}


def roman_value(numeral: str) -> int:
    values = [_VALUES[each] for each in numeral]
    return sum(
        -each if each < following else each for each, following in zip(values, [*values[1:], 0], strict=True)
    )
