"""Surprisal and multiple choice by layer, through the logit lens and a tuned lens."""
