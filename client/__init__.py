"""Sending jobs to a fleet. The names exported here are public."""

from speechfleet.client.asynchronous import AsyncFleet, AsyncJob
from speechfleet.client.fleet import Fleet
from speechfleet.client.formats import render
from speechfleet.client.hold import Hold
from speechfleet.client.job import Job
from speechfleet.client.voices import Voices

__all__ = ["AsyncFleet", "AsyncJob", "Fleet", "Hold", "Job", "Voices", "render"]
