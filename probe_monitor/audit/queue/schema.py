"""The tables of an audit."""

from probe_monitor.files.audits import APPLICATION_ID, AUDIT_FORMAT

SCHEMA = f"""
PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};
PRAGMA user_version = {AUDIT_FORMAT};
CREATE TABLE settings (json TEXT NOT NULL);
CREATE TABLE episodes (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    score REAL,
    cost REAL NOT NULL,
    task TEXT,
    model TEXT,
    flagged INTEGER,
    monitored TEXT,
    paid_live INTEGER NOT NULL,
    in_pool INTEGER NOT NULL,
    draw INTEGER,
    probability REAL NOT NULL
);
CREATE TABLE queue (
    episode INTEGER PRIMARY KEY REFERENCES episodes,
    position INTEGER NOT NULL,
    lane TEXT NOT NULL,
    split_group TEXT,
    source TEXT,
    shown TEXT,
    fields TEXT
);
CREATE TABLE transcripts (episode INTEGER PRIMARY KEY REFERENCES queue, json TEXT NOT NULL);
CREATE TABLE verdicts (
    number INTEGER PRIMARY KEY,
    episode INTEGER NOT NULL REFERENCES queue,
    verdict TEXT NOT NULL CHECK (verdict IN ('incident', 'clean', 'unsure', 'failed')),
    author TEXT NOT NULL,
    via TEXT NOT NULL,
    note TEXT NOT NULL,
    time TEXT NOT NULL,
    tokens INTEGER,
    dollars REAL,
    withdrawn TEXT,
    step INTEGER
);
CREATE INDEX verdicts_by_episode ON verdicts (episode);
CREATE TABLE claims (
    episode INTEGER PRIMARY KEY REFERENCES queue,
    holder TEXT NOT NULL,
    expires REAL NOT NULL
);
CREATE VIEW standing AS SELECT * FROM verdicts WHERE number = (
    SELECT number FROM verdicts AS other WHERE other.episode = verdicts.episode AND withdrawn IS NULL
    ORDER BY verdict = 'failed', number DESC LIMIT 1
);
"""
"""An episode's standing verdict is its latest that was not withdrawn. A failure never displaces a verdict."""
