"""Free-form sentences and the caption that each calls for (model-labelled).

None has a word that the quick start's function stage acts on, so they test the writer alone.
"""

SENTENCES = [
    ("a lighthouse under the stars", "night", "sea"),
    ("a whale surfacing beneath a full moon", "night", "sea"),
    ("fishing boats leaving the harbour at first light", "dawn", "sea"),
    ("surfers paddling out before breakfast", "dawn", "sea"),
    ("a yacht on the waves in blazing sunshine", "noon", "sea"),
    ("children swimming at the beach after lunch", "noon", "sea"),
    ("a ship sailing away as the sun goes down", "sunset", "sea"),
    ("gulls over the pier at the end of the day", "sunset", "sea"),
    ("camels resting under the milky way", "night", "desert"),
    ("a scorpion hunting on the sand in the dark", "night", "desert"),
    ("a caravan sets out across the Sahara as the sun comes up", "dawn", "desert"),
    ("a cactus in the earliest light of the day", "dawn", "desert"),
    ("a mirage shimmering in the scorching heat", "noon", "desert"),
    ("the pyramids with the sun straight overhead", "noon", "desert"),
    ("a cowboy rides through the sand toward the setting sun", "sunset", "desert"),
    ("an oasis in the last red glow of the day", "sunset", "desert"),
    ("an owl hooting among moonlit pines", "night", "forest"),
    ("fireflies between dark trees", "night", "forest"),
    ("birds waking up in the oaks", "dawn", "forest"),
    ("a deer in the dewy ferns as the day begins", "dawn", "forest"),
    ("a picnic lunch under tall trees", "noon", "forest"),
    ("squirrels playing in a sunny grove", "noon", "forest"),
    ("a fox among the firs as the sun sinks", "sunset", "forest"),
    ("a log cabin in the trees at golden hour", "sunset", "forest"),
    ("snowy peaks by starlight", "night", "mountains"),
    ("climbers asleep in their tent on Everest", "night", "mountains"),
    ("the first rays of the rising sun touch the summit", "dawn", "mountains"),
    ("hikers wake early to climb the Alps", "dawn", "mountains"),
    ("skiers on a glacier on a bright clear day", "noon", "mountains"),
    ("an eagle over the Rockies in full sunlight", "noon", "mountains"),
    ("the Himalayas glow orange in the fading light", "sunset", "mountains"),
    ("a goat on a high ridge watches the sun set", "sunset", "mountains"),
]
