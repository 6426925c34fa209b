BEGIN TRANSACTION;
CREATE TABLE corrections (  -- The results in `segments` that are corrected; see `Correction`
    key BLOB PRIMARY KEY, file TEXT, original TEXT
) WITHOUT ROWID;
INSERT INTO "corrections" VALUES(X'61',NULL,'e0f6d8edd3d585ad6efc74da48ab879c');
CREATE TABLE metadata (key BLOB PRIMARY KEY, json TEXT);
CREATE TABLE orphans (key BLOB PRIMARY KEY);
CREATE TABLE outputs (
    key BLOB PRIMARY KEY,  -- The stem, case-folded because some file systems ignore case
    stem BLOB NOT NULL,    -- The output files' path under the output folder, without the extension
    origin TEXT UNIQUE,    -- The id of the input row that owns the stem
    source TEXT,           -- The id of the folder or manifest that first used the stem
    essence TEXT,          -- The request digest of the last job that was sent
    job TEXT,              -- The last job's id, saved before the job is sent
    written TEXT           -- JSON: a `WrittenFile` for each extension
) WITHOUT ROWID;
INSERT INTO "outputs" VALUES(X'3030303032',X'3030303032','ccc553fed9e6f784750834f1462c837f 1','34406bce87818ac1c48f603b1066ccea','3e373d8c6ef1f91e0888dbb791104796','aa0b62e1-73ae-4317-a5a2-a87e06403f2b','{".json":["74234e98afe7",55,641612226]}');
INSERT INTO "outputs" VALUES(X'61',X'61','3e5e79b3de27eac0f5b7ee1b0db80e44 1','34406bce87818ac1c48f603b1066ccea','e6d51195245bbefc1eebcedc8c11cced','035caf85-6937-4a87-b878-1e46b6ba7a67','{".json":["d67bf1d0ce82",167,3554546730]}');
CREATE TABLE replaced (  -- The request digest that a source had before another source reran the output
    key BLOB, source TEXT, essence TEXT, PRIMARY KEY (key, source)
) WITHOUT ROWID;
CREATE TABLE reports (name TEXT PRIMARY KEY, source TEXT UNIQUE);
CREATE TABLE requests (  -- The source that last asked for each output, with its request and input digests
    key BLOB PRIMARY KEY, source TEXT, is_manifest INTEGER, essence TEXT, file TEXT
) WITHOUT ROWID;
CREATE TABLE segments (  -- The input's name, and its result if that is corrected or has no JSON file
    key BLOB PRIMARY KEY, essence TEXT, name BLOB, rows BLOB
);
INSERT INTO "segments" VALUES(X'61','e6d51195245bbefc1eebcedc8c11cced',NULL,X'789C558C410EC2300C04BF52F95C205C79025F403D186595466A9D2A7655A4AA7F27EE0571F47876769A4BC4448F8ECA02E17CDBC6AC0BEAE5CD0AEA3BDAB84A96A44D790DED367CCCF56719C5FF134B5A39C1194E12D7CA968B3412AEE1DE8822CD103B1B3BA971F544E87D117FDA5FFA188E2F3A1E2FA0');
COMMIT;
PRAGMA user_version = 3;
