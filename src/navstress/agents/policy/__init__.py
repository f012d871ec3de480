"""Compact recurrent policies with RGB input, in the style of SPOC and FLaRe."""
