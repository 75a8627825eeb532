#!/bin/bash
mkdir backup && cp notes.txt backup
