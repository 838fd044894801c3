"""One pool for a team: the admin loads models and adapters while it serves, and each member chooses among them.

SKEIN_ADMIN_KEY=… SKEIN_API_KEY=… python team_pool.py 1.5b legal=./legal-lora

OpenAI's clients choose the same way, with `model="compact"` or `model="house"`.
"""

import os
import sys

import skein

source, *adapters = sys.argv[1:]

with skein.Client(api_key=os.environ.get("SKEIN_ADMIN_KEY")) as admin:
    # Each model has its own settings. Loading a name again replaces its model, and no request is refused meanwhile.
    admin.load_model("exact", source, temperature=0, slots=16)
    admin.load_model("compact", source, quant="int8", slots=16)
    # An adapter shares its base's weights and batches, and is chosen by its name like any model.
    for adapter in adapters:
        name, _, lora = adapter.partition("=")
        admin.load_model(name, lora, base="exact")
    # Every key can start from a state that is published. It is rebuilt when its model gets new weights.
    admin.chat("My name is Marika.", model="exact", save="house", publish=True, replace=True)

with skein.Client() as member:
    for model in member.models():
        reply = member.chat("What is 12 + 30?", model=model.name)
        print(f"{model.name} ({reply.fingerprint}): {reply.text}")
    print(f"house: {member.chat('What is my name?', state='house').text}")
