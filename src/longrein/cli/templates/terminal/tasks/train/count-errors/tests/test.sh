#!/bin/bash
# This enters the sandbox after the agent has ended. The number that it writes is the reward, and 1 is a pass.
if [[ $(cat /app/count.txt) == 2 ]]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
