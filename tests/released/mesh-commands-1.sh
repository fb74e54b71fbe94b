build/bin/shardwire launch --mesh dp=2,tp=2 --name demo --detach -- build/bin/meshes
build/bin/shardwire repl demo <<'END'    # or type these at its prompt
new learner trainer
call learner[dp=0].step {"lr": 0.1}
END
build/bin/shardwire stop demo
