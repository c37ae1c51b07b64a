from normlib import lab

lab.start()
print(lab.__file__)
