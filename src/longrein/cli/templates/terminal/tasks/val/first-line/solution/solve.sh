#!/bin/bash
head -n 1 cities.txt > first.txt
