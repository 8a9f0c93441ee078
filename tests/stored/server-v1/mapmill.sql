BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE attempts (
	job TEXT NOT NULL,
	seq INTEGER NOT NULL,
	name TEXT NOT NULL,
	stage INTEGER NOT NULL,
	task TEXT NOT NULL,
	worker TEXT NOT NULL,
	backup BOOLEAN NOT NULL,
	started_s DOUBLE NOT NULL,
	ended_s DOUBLE,
	state TEXT NOT NULL,
	message TEXT NOT NULL,
	log BLOB,
	PRIMARY KEY (job, seq),
	FOREIGN KEY(job) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "attempts" VALUES('e944ce60c9be',0,'4af313d1-1',0,'0','worker-0',0,1798850765.79959,1.79885076584780216217e+09,'succeeded','',NULL);
INSERT INTO "attempts" VALUES('e944ce60c9be',1,'4af313d1-2',1,'0','worker-0',0,1.79885076585449242592e+09,1.79885076587832260132e+09,'succeeded','',NULL);
INSERT INTO "attempts" VALUES('e944ce60c9be',2,'4af313d1-3',2,'0','worker-0',0,1.79885076588607311249e+09,1.79885076590233826637e+09,'succeeded','',NULL);
CREATE TABLE files (
	seq INTEGER NOT NULL,
	id TEXT NOT NULL,
	owner TEXT NOT NULL,
	kind TEXT NOT NULL,
	name TEXT NOT NULL,
	size BIGINT NOT NULL,
	identity TEXT NOT NULL,
	ready BOOLEAN NOT NULL,
	upload TEXT,
	created_s DOUBLE NOT NULL,
	PRIMARY KEY (seq),
	CONSTRAINT files_kind CHECK (kind in ('raw', 'code')),
	FOREIGN KEY(owner) REFERENCES users (id),
	CONSTRAINT files_id UNIQUE (id),
	CONSTRAINT files_once UNIQUE (owner, identity)
);
INSERT INTO "files" VALUES(1,'27ca1582ca44','33207c37b146','code','job.py',135,'d4d3913178690efdd8b2878bd3cb392b153ede7e2b28a5e9b4ad61e76bbacb74',1,'begun',1.79885076567313742638e+09);
INSERT INTO "files" VALUES(2,'563269adf363','33207c37b146','raw','in.txt',6,'3dfce2709f7b2c623d4cb8cda849ad35179d31bd4b8f908624d28e18eac24add',1,'begun',1.79885076567313742638e+09);
CREATE TABLE jobs (
	seq INTEGER NOT NULL,
	id TEXT NOT NULL,
	owner TEXT NOT NULL,
	name TEXT NOT NULL,
	state TEXT NOT NULL,
	activity TEXT NOT NULL,
	single BOOLEAN NOT NULL,
	idempotency_key TEXT,
	request_digest TEXT NOT NULL,
	created_s DOUBLE NOT NULL,
	started_s DOUBLE,
	ended_s DOUBLE,
	result_bytes BIGINT NOT NULL,
	steps TEXT NOT NULL,
	stages TEXT NOT NULL,
	summary TEXT,
	error TEXT,
	written_as TEXT,
	PRIMARY KEY (seq),
	CONSTRAINT jobs_state CHECK ((state in ('initializing', 'queued', 'running')) = (ended_s is null)),
	FOREIGN KEY(owner) REFERENCES users (id),
	CONSTRAINT jobs_id UNIQUE (id),
	CONSTRAINT jobs_once UNIQUE (owner, idempotency_key)
);
INSERT INTO "jobs" VALUES(1,'e944ce60c9be','33207c37b146','job.py','succeeded','',1,'5591123904c9cfe5f7996ab70a2ddd48','94ccb23b431653ec04ef3e93e7bc90692caf906bd9613cbc07c36c17b5166de9',1.79885076574562430382e+09,1.79885076584815144539e+09,1.79885076590835285187e+09,8,'[{"name":"step 1","inputs":[],"sides":[],"shuffles":true,"looped":false}]','[{"progress":{"stage":1,"label":"map","done_bytes":1030,"total_bytes":1030,"done_tasks":1,"total_tasks":1,"steps":["step 1"],"figures":{"user_s":0.0,"engine_s":0.0082,"waiting_s":0.0099,"spills":0,"cramped":false,"shuffled":{"reducers":1,"pairs":3,"combined_pairs":2,"partition_bytes":[888],"hot_keys":[["''a''",2]]},"preview":null}},"started_s":1798850765.854566,"ended_s":1798850765.8861532},{"progress":{"stage":2,"label":"reduce","done_bytes":944,"total_bytes":944,"done_tasks":1,"total_tasks":1,"steps":["step 1"],"figures":{"user_s":0.0,"engine_s":0.0068,"waiting_s":0.0061,"spills":0,"cramped":false,"shuffled":null,"preview":{"first":[["a","2"],["b","1"]],"largest":[["a",2.0],["b",1.0]]}}},"started_s":1798850765.8861735,"ended_s":1798850765.904834}]','{"output":null,"output_format":"text","seconds":0.059,"workers":2,"input_files":1,"input_bytes":6,"input_records":1,"output_parts":1,"output_bytes":8,"output_pairs":2,"tasks":2,"resumed_tasks":0,"reused_tasks":0,"retries":0,"rejected":0,"rejected_file":null,"counters":{},"notes":[],"findings":[]}',NULL,'{"mapmill":"0.2.0","output_format":"text","compression":null}');
CREATE TABLE journals (
	job TEXT NOT NULL,
	number INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (job, number),
	FOREIGN KEY(job) REFERENCES jobs (id) ON DELETE CASCADE
);
CREATE TABLE litter (
	seq INTEGER NOT NULL,
	prefix TEXT NOT NULL,
	job TEXT,
	PRIMARY KEY (seq)
);
CREATE TABLE needs (
	job TEXT NOT NULL,
	id TEXT NOT NULL,
	PRIMARY KEY (job, id),
	FOREIGN KEY(job) REFERENCES jobs (id) ON DELETE CASCADE
);
CREATE TABLE orders (
	job TEXT NOT NULL,
	content TEXT NOT NULL,
	PRIMARY KEY (job),
	FOREIGN KEY(job) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "orders" VALUES('e944ce60c9be','{"inputs":[["in.txt",["users/33207c37b146/raw/563269adf363",6,""],null,""]],"parcels":[[{"path":"code/job.py","unpack":false},["users/33207c37b146/code/27ca1582ca44",135,""]]],"code":"code/job.py","files":{},"given":{"reducers":null,"input_format":null,"encoding":"utf-8","encoding_errors":"strict","output_format":"text","compression":null,"params":{},"arguments":[],"skip_bad_records":0,"split_bytes":null,"max_attempts":null,"task_timeout_s":null},"single":true,"image":null}');
CREATE TABLE results (
	job TEXT NOT NULL,
	seq INTEGER NOT NULL,
	name TEXT NOT NULL,
	location TEXT NOT NULL,
	size BIGINT NOT NULL,
	pairs BIGINT NOT NULL,
	rejected BOOLEAN NOT NULL,
	PRIMARY KEY (job, seq),
	FOREIGN KEY(job) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "results" VALUES('e944ce60c9be',0,'part-00000.txt','users/33207c37b146/jobs/e944ce60c9be/2/4af313d1-3/part-0',8,2,0);
CREATE TABLE server (
	epoch BIGINT NOT NULL,
	secret TEXT NOT NULL,
	PRIMARY KEY (secret)
);
INSERT INTO "server" VALUES(1,'30b37a022ad4011267a5df0a05771ff966b8acf5f5c4ccd259d4506a39d3278f');
CREATE TABLE sessions (
	id TEXT NOT NULL,
	login BLOB NOT NULL,
	ends_s DOUBLE NOT NULL,
	PRIMARY KEY (id)
);
CREATE TABLE users (
	id TEXT NOT NULL,
	issuer TEXT NOT NULL,
	subject TEXT NOT NULL,
	name TEXT NOT NULL,
	PRIMARY KEY (id),
	CONSTRAINT users_identity UNIQUE (issuer, subject)
);
INSERT INTO "users" VALUES('33207c37b146','','owner','owner');
CREATE INDEX files_by_owner ON files (owner, seq);
CREATE INDEX jobs_by_owner ON jobs (owner, seq);
CREATE INDEX jobs_by_state ON jobs (state, owner);
CREATE INDEX needs_by_id ON needs (id);
COMMIT;
