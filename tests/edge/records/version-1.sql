BEGIN TRANSACTION;
CREATE TABLE counts (
        scope TEXT NOT NULL,
        key NOT NULL,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        count INTEGER NOT NULL,
        PRIMARY KEY (scope, key, kind, name)
    ) WITHOUT ROWID;
INSERT INTO "counts" VALUES('all','','decision','false_alarm',1);
INSERT INTO "counts" VALUES('all','','defect','dark',2);
INSERT INTO "counts" VALUES('all','','latency','5',4);
INSERT INTO "counts" VALUES('all','','latency','sum_us',16000);
INSERT INTO "counts" VALUES('all','','reason','defect',2);
INSERT INTO "counts" VALUES('all','','reason','good',1);
INSERT INTO "counts" VALUES('all','','reason','late',1);
INSERT INTO "counts" VALUES('all','','setup','1',3);
INSERT INTO "counts" VALUES('all','','verdict','not_inspected',1);
INSERT INTO "counts" VALUES('all','','verdict','pass',1);
INSERT INTO "counts" VALUES('all','','verdict','reject',1);
INSERT INTO "counts" VALUES('all','','verdict','review',1);
INSERT INTO "counts" VALUES('lot','7','decision','false_alarm',1);
INSERT INTO "counts" VALUES('lot','7','defect','dark',2);
INSERT INTO "counts" VALUES('lot','7','latency','5',4);
INSERT INTO "counts" VALUES('lot','7','latency','sum_us',16000);
INSERT INTO "counts" VALUES('lot','7','reason','defect',2);
INSERT INTO "counts" VALUES('lot','7','reason','good',1);
INSERT INTO "counts" VALUES('lot','7','reason','late',1);
INSERT INTO "counts" VALUES('lot','7','setup','1',3);
INSERT INTO "counts" VALUES('lot','7','verdict','not_inspected',1);
INSERT INTO "counts" VALUES('lot','7','verdict','pass',1);
INSERT INTO "counts" VALUES('lot','7','verdict','reject',1);
INSERT INTO "counts" VALUES('lot','7','verdict','review',1);
INSERT INTO "counts" VALUES('minute',29984481,'verdict','not_inspected',1);
INSERT INTO "counts" VALUES('minute',29984481,'verdict','pass',1);
INSERT INTO "counts" VALUES('minute',29984481,'verdict','reject',1);
INSERT INTO "counts" VALUES('minute',29984481,'verdict','review',1);
CREATE TABLE gaps (
        id INTEGER PRIMARY KEY,
        cause TEXT NOT NULL,
        lot TEXT,
        from_us INTEGER NOT NULL,
        until_us INTEGER,
        after_part_id INTEGER,
        parts INTEGER
    );
INSERT INTO "gaps" VALUES(1,'crash',NULL,1799068887237701,NULL,NULL,NULL);
CREATE TABLE images (
        record INTEGER NOT NULL,
        view INTEGER NOT NULL,
        shelf TEXT NOT NULL,
        path TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        width INTEGER NOT NULL,
        height INTEGER NOT NULL,
        PRIMARY KEY (record, view),
        FOREIGN KEY (record, view) REFERENCES views
    ) WITHOUT ROWID;
INSERT INTO "images" VALUES(1,0,'pass','images/0/1-0.tiff',4096,16,16);
INSERT INTO "images" VALUES(2,0,'decided','images/0/2-0.tiff',4096,16,16);
INSERT INTO "images" VALUES(3,0,'reject','images/0/3-0.tiff',4096,16,16);
CREATE TABLE lots (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,
        first_record INTEGER,
        last_record INTEGER
    );
INSERT INTO "lots" VALUES(1,'7',1,4);
CREATE TABLE parts (
        record INTEGER PRIMARY KEY,
        time_us INTEGER NOT NULL,
        part_id INTEGER NOT NULL,
        lot INTEGER REFERENCES lots,
        verdict TEXT NOT NULL,
        reason TEXT NOT NULL,
        latency_us INTEGER,
        shadow INTEGER NOT NULL
    );
INSERT INTO "parts" VALUES(1,1799068886692754,1,1,'pass','good',4000,0);
INSERT INTO "parts" VALUES(2,1799068886693013,2,1,'review','defect',4000,0);
INSERT INTO "parts" VALUES(3,1799068886693135,3,1,'reject','defect',4000,0);
INSERT INTO "parts" VALUES(4,1799068886693145,4,1,'not_inspected','late',4000,0);
CREATE TABLE setups (
        id INTEGER PRIMARY KEY,
        bundle TEXT NOT NULL,
        engine TEXT NOT NULL,
        backend TEXT NOT NULL,
        model TEXT NOT NULL,
        family TEXT NOT NULL,
        input_width INTEGER NOT NULL,
        input_height INTEGER NOT NULL,
        classes TEXT NOT NULL,
        UNIQUE (bundle, engine, backend, classes)
    );
INSERT INTO "setups" VALUES(1,'aba6a33118941ad180072a65ac96e95b6b5d95da68979da6db542c7b5761e4dd','4e45a3dbd00dfc75431a522bfdff3dd5e2659c573f7e22cb824382f3da69b236','onnxruntime int8-fp32','','classifier',16,16,'[{"name":"light","role":"good","review_from":0.5,"reject_from":0.8},{"name":"dark","role":"defect","review_from":0.5,"reject_from":0.8}]');
CREATE TABLE trail (
        number INTEGER PRIMARY KEY,
        time_us INTEGER NOT NULL,
        user TEXT NOT NULL,
        kind TEXT NOT NULL,
        subject TEXT NOT NULL,
        lot TEXT,
        old TEXT NOT NULL,
        new TEXT NOT NULL,
        why TEXT NOT NULL,
        hash TEXT NOT NULL
    );
INSERT INTO "trail" VALUES(1,1799068886686110,'station','mode','',NULL,'null','"gating"','set in line.toml','74c48e27fb7fb628769bfe3b25e7935128c8e3b5a8a7b6bae3b72a8c11dfd143');
INSERT INTO "trail" VALUES(2,1799068886691490,'station','recipe','top',NULL,'null','1','set in line.toml','87b631cf6aaed1e9a5af359b7eb60de16504292cc72a29652259961e474fa83e');
INSERT INTO "trail" VALUES(3,1799068886691490,'station','model','top',NULL,'null','{"name":"","bundle":"aba6a33118941ad180072a65ac96e95b6b5d95da68979da6db542c7b5761e4dd","engine":"4e45a3dbd00dfc75431a522bfdff3dd5e2659c573f7e22cb824382f3da69b236","backend":"onnxruntime int8-fp32"}','set in line.toml','a248f746b85fcc61cd12896afe9a5b72a8973ecf19a9aec71709ebb69f1ec008');
INSERT INTO "trail" VALUES(4,1799068886691505,'plc','lot','','7','null','"7"','written to the lot register','0311c57d39e6e39b5954940a25a4aa533f87661901190020fbc6789ba9699093');
INSERT INTO "trail" VALUES(5,1799068886693150,'plc','lot','','7','"7"','null','written to the lot register','9ef714e364d3fb4deb9a4b30048ffe1f85a46667d2b685403abdab79424dc5db');
INSERT INTO "trail" VALUES(6,1799068886724364,'qa','decision','2/0','7','null','{"outcome":"good","labels":[]}','a test','1bde77a9ff393a3fa789025471065ce9dd208e39a40f1a8d2770ad4da27f19a4');
INSERT INTO "trail" VALUES(7,1799068886822401,'qa','thresholds','aba6a33118941ad180072a65ac96e95b6b5d95da68979da6db542c7b5761e4dd',NULL,'[{"name":"light","role":"good","review_from":0.5,"reject_from":0.8},{"name":"dark","role":"defect","review_from":0.5,"reject_from":0.8}]','[{"name":"light","role":"good","review_from":0.5,"reject_from":0.8},{"name":"dark","role":"defect","review_from":0.3,"reject_from":0.8}]','a test','eba74c64529f8aa339ebd2cb64fb14e53ad722c8a4ec001392b4db8fcb928fba');
INSERT INTO "trail" VALUES(8,1799068886861475,'engineer','optics','top',NULL,'null','{"shape":[16,16,1],"measures":{"brightness":200.175,"contrast":2.0763,"sharpness":1.9768,"blue_minus_green":0.0,"red_minus_green":0.0,"foreground":0.475,"clipped":0.0,"blank":0.0},"zones":[0.9994,0.9944,0.9994,1.0044,0.9994,0.9994,0.9994,0.9994,0.9994,1.0044,0.9994,1.0044,0.9994,0.9994,0.9994,0.9994]}','from the command line','d34f805b6ce90281ebc7bd8fc1a543ec133ef6caf89d860429c1aabeb7503a4c');
INSERT INTO "trail" VALUES(9,1799068886889935,'engineer','optics_check','top',NULL,'null','{"failures":[],"reading":{"shape":[16,16,1],"measures":{"brightness":200.175,"contrast":2.0763,"sharpness":1.9768,"blue_minus_green":0.0,"red_minus_green":0.0,"foreground":0.475,"clipped":0.0,"blank":0.0},"zones":[0.9994,0.9944,0.9994,1.0044,0.9994,0.9994,0.9994,0.9994,0.9994,1.0044,0.9994,1.0044,0.9994,0.9994,0.9994,0.9994]}}','from the command line','cc34dc9dd93eb6b9e8c269c384b33fb198293616c64ea652d6b66e366b2202d9');
INSERT INTO "trail" VALUES(10,1799068887227416,'admin','user','qa',NULL,'null','"added"','a test','e812308baea2991578cb21da6b6b20ba0123eaf5eedd2f72c0e75141d226c0b8');
CREATE TABLE trail_head (number INTEGER NOT NULL, hash TEXT NOT NULL);
INSERT INTO "trail_head" VALUES(10,'e812308baea2991578cb21da6b6b20ba0123eaf5eedd2f72c0e75141d226c0b8');
CREATE TABLE users (name TEXT PRIMARY KEY, password_hash TEXT NOT NULL);
INSERT INTO "users" VALUES('qa','scrypt:16384:c2e0d2629e0754df68d25da64a4e5a66:ac1b22a726119d87c1e33dd451bafba9bdf058d740ed580043ece8e034a8423f1833d2872dfba930d5f79be09eddd3be811c598ab8febc22ee4230f6bd7cdfe1');
CREATE TABLE views (
        record INTEGER NOT NULL REFERENCES parts,
        view INTEGER NOT NULL,
        station TEXT NOT NULL,
        verdict TEXT NOT NULL,
        reason TEXT NOT NULL,
        setup INTEGER REFERENCES setups,
        detail TEXT,
        class_scores BLOB,
        detections TEXT,
        findings TEXT,
        PRIMARY KEY (record, view)
    ) WITHOUT ROWID;
INSERT INTO "views" VALUES(1,0,'top','pass','good',1,NULL,X'0000803F00000000','[[0,1.0,[0.0,0.0,16.0,16.0]]]',NULL);
INSERT INTO "views" VALUES(2,0,'top','review','defect',1,'dark 0.50',X'0000003F0000003F','[[0,0.5,[0.0,0.0,16.0,16.0]],[1,0.5,[0.0,0.0,16.0,16.0]]]',NULL);
INSERT INTO "views" VALUES(3,0,'top','reject','defect',1,'dark 1.00',X'000000000000803F','[[1,1.0,[0.0,0.0,16.0,16.0]]]',NULL);
INSERT INTO "views" VALUES(4,0,'top','not_inspected','late',NULL,NULL,NULL,NULL,NULL);
CREATE INDEX parts_by_id ON parts (part_id);
CREATE INDEX images_by_shelf ON images (shelf, record, view, bytes);
CREATE INDEX trail_by_subject ON trail (kind, subject);
CREATE INDEX trail_by_kind ON trail (kind);
CREATE INDEX trail_by_lot ON trail (lot, kind);
COMMIT;
PRAGMA application_id = 1718378871;
PRAGMA user_version = 1;
PRAGMA journal_mode = WAL;
