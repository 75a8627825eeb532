#!/bin/bash
if [[ $(cat /app/first.txt) == Lisbon ]]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
