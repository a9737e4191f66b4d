"""Were these completions sampled from this model, with the settings that are claimed?"""
