#!/bin/bash
# A reward may be partial: half for the folder, and all for the copy too.
cd /app
reward=0
[[ -d backup ]] && reward=0.5
[[ -f notes.txt && $(cat backup/notes.txt) == "Water the plants." ]] && reward=1
echo $reward > /logs/verifier/reward.txt
